"""Runs Python with the simulated device in it, and in every Python that it starts.

    PYTHONPATH=tests python -m simulator SCRIPT [ARGUMENT ...]

A process that has seen a hazard prints it at exit, and fails.
"""

import os
import sys
from pathlib import Path


def main() -> None:
    # For `python tests/simulator`, which needs no PYTHONPATH.
    sys.path[0] = str(Path(__file__).parents[1])
    from simulator import build

    if len(sys.argv) < 2:
        sys.exit(__doc__)
    build.load()
    # torch loads the devices that installed packages announce in this way.
    package = build.folder() / "plug-in" / "simulator-0.dist-info"
    package.mkdir(parents=True, exist_ok=True)
    for name, text in {
        "METADATA": "Metadata-Version: 2.1\nName: simulator\nVersion: 0\n",
        "entry_points.txt": "[torch.backends]\nsim = simulator.plug_in:load\n",
    }.items():
        if not (package / name).exists():
            (package / name).write_text(text)
    paths = [str(package.parent), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    changes = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
    }
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | changes)


main()
