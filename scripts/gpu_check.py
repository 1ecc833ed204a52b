"""Runs the tests and benchmarks on one GPU: python scripts/gpu_check.py FOLDER

It installs nothing, stops within 8 minutes, and leaves summary.txt and logs.zip in the folder.
"""

import argparse
import math
import os
import signal
import sys
import tempfile
from pathlib import Path

from checkup import archive, stages
from checkup.plan import BACKENDS, OPTIONAL, Plan
from checkup.summary import summarize

# A worker keeps up to ten ranks alive, of which four are busy. Each has a CUDA context.
MOST_WORKERS, CORES_A_WORKER = 4, 4
# So that many failures do not push the verdicts off the screen.
PRINTED_LINES = 70


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path)
    add("--device", default="cuda", choices=list(BACKENDS), help="sim or cpu: a rehearsal")
    add("--seconds", type=float, default=470, help="for the whole run")
    add("--probe-seconds", type=float, default=60, help="for the probe; 0 forces Gloo")
    add("--test-seconds", type=float, default=math.inf, help="for all tests; by default the rest")
    add("--test-limit", type=float, default=60, help="seconds for one test")
    add("--benchmark-seconds", type=float, default=130, help="reserved for the benchmarks")
    workers = min(MOST_WORKERS, max(1, len(os.sched_getaffinity(0)) // CORES_A_WORKER))
    add("--workers", type=int, default=workers, help="how many tests run at once")
    add("--tests", default="", metavar="'ARGUMENTS'", help="for pytest: --tests='-k wire'")
    add("--skip", nargs="+", default=[], choices=OPTIONAL, help="stages to leave out")
    options = parser.parse_args()
    if min(options.workers, options.seconds, options.test_seconds, options.test_limit) <= 0:
        parser.error("--workers, --seconds, --test-seconds and --test-limit must be positive")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot create {options.folder}: {error.strerror}")
    return options


def main() -> int:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    stages.adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as logs:
        plan = Plan(options, Path(logs))
        plan.run()
        lines = summarize(plan)
        (options.folder / "summary.txt").write_text("\n".join(lines) + "\n")
        archive.pack(plan.logs, options.folder / "logs.zip")
    print("", *lines[:PRINTED_LINES], sep="\n")
    if lines[PRINTED_LINES:]:
        print(f"{len(lines) - PRINTED_LINES} more lines are in {options.folder / 'summary.txt'}.")
    return 0 if plan.passed() else 1


if __name__ == "__main__":
    sys.exit(main())
