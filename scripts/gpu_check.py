"""Runs the tests and benchmarks on CUDA: python scripts/gpu_check.py FOLDER

It installs nothing, stops within 8 minutes, and leaves a log of each stage in the folder.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUDGET_SECONDS = 465
BENCHMARKS = ("kernels", "accumulate", "optimizer", "tiny")


def run_stage(name: str, arguments: list[str], folder: Path, seconds: float) -> tuple[bool, str]:
    started = time.monotonic()
    log = folder / f"{name}.log"
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": paths},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(max(seconds, 0)) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            stop(process)
    line = f"{name}: {verdict} after {time.monotonic() - started:.0f} s"
    print(line, *log.read_text().splitlines()[-12:], sep="\n    ", flush=True)
    return verdict == "ok", line


def stop(process: "subprocess.Popen[bytes]") -> None:
    # An interrupt first, so that pytest prints its failures and torchrun ends its ranks.
    for sent in (signal.SIGINT, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, sent)
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                continue


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--device", default="cuda", choices=["cuda", "cpu"], help="cpu: a rehearsal"
    )
    arguments = parser.parse_args()
    deadline = time.monotonic() + BUDGET_SECONDS
    probe = [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
    if arguments.device == "cuda" and subprocess.run(probe).returncode:
        print(f"gpu-check: {sys.executable} has no torch that sees a GPU.", file=sys.stderr)
        return 1
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    # The tests come last, since they alone can use up the time.
    stages = {
        "check": ["-m", "gradbuf", "check"],
        "benchmark": ["benchmarks/run.py", *BENCHMARKS, "--out", str(folder / "benchmark")],
        "demo": ["examples/two_decoders.py", "--steps", "40"],
        "tests": ["-m", "pytest", "--device", arguments.device, "-m", "not host", "--tb=short"],
    }
    stages["tests"] += ["--programs", "100", "--maxfail", "8", "--durations", "10"]
    results = [
        run_stage(name, stage, folder, deadline - time.monotonic())
        for name, stage in stages.items()
    ]
    (folder / "summary.txt").write_text("".join(f"{line}\n" for _, line in results))
    return 0 if all(passed for passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
