"""What `import torch` calls under `python -m simulator`."""

import atexit
import os
import sys


def _fail_on_hazards() -> None:
    from simulator.hazards import take_hazards

    if hazards := take_hazards():
        print(*hazards, sep="\n", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)


def load() -> None:
    from simulator.device import install

    install()
    atexit.register(_fail_on_hazards)
