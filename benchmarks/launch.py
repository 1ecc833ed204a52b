"""Starts the ranks of one case on this node. They meet through a file, and talk over loopback."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from results import Table

FOLDER_VARIABLE = "GRADBUF_BENCH_FOLDER"
# The bucket must hold loopback's 64 KiB packets, and the queue a whole TCP window.
_SHAPE = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 400ms"
_OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{_SHAPE} && exec "$@"', "sh"]


def _with_admin_tools() -> dict[str, str]:
    return os.environ | {"PATH": os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])}


def why_no_slow_link() -> str | None:
    environment = _with_admin_tools()
    for tool in ("unshare", "ip", "tc"):
        if not shutil.which(tool, path=environment["PATH"]):
            return f"{tool} is not installed"
    tried = subprocess.run([*_OWN_NETWORK, "true"], env=environment, capture_output=True, text=True)
    return f"no shaped network namespace: {tried.stderr.strip()}" if tried.returncode else None


def _supervise(folder: Path, ranks: int, command: Sequence[str]) -> int:
    threads = str(max(1, len(os.sched_getaffinity(0)) // ranks))
    shared = {
        FOLDER_VARIABLE: str(folder),
        "WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", threads),
    }
    processes = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(ranks))
    ]
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.5)
        return int(any(codes))
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_ranks(arguments: Sequence[str], ranks: int, slow_link: bool, log: Path) -> Iterator[Table]:
    """Yields each table as rank 0 reports it. What the ranks print goes to `log`."""
    with tempfile.TemporaryDirectory() as folder, log.open("w") as output:
        reports = Path(folder, "tables")
        reports.touch()
        command = [sys.executable, __file__, folder, str(ranks), sys.executable, *arguments]
        supervisor = subprocess.Popen(
            [*_OWN_NETWORK, *command] if slow_link else command,
            env=_with_admin_tools(),
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        with supervisor:
            seen, running = 0, True
            while running:
                time.sleep(0.5)
                running = supervisor.poll() is None
                *lines, _ = reports.read_text().split("\n")
                yield from (Table.from_json(json.loads(line)) for line in lines[seen:])
                seen = len(lines)
    if supervisor.returncode:
        tail = "\n".join(log.read_text().splitlines()[-20:])
        raise SystemExit(f"{tail}\nA rank failed. All of its output is in {log}.")


if __name__ == "__main__":
    sys.exit(_supervise(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
