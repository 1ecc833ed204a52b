"""Runs commands under deadlines, and leaves none of their processes behind."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OK, FAILED, OUT_OF_TIME = "ok", "FAILED", "OUT OF TIME"
SWEEP_SECONDS = 8
_PR_SET_CHILD_SUBREAPER = 36


def _places(ranks: int) -> list[dict[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(ranks)}
    # NCCL refuses two ranks on one card only if it takes them to be on one host.
    return [
        shared | {"RANK": rank, "LOCAL_RANK": rank, "NCCL_HOSTID": f"rank-{rank}"}
        for rank in map(str, range(ranks))
    ]


class Stage:
    """One process, or `ranks` of them that form a group. It starts when it is made."""

    def __init__(
        self,
        log: Path,
        command: Sequence[str],
        environment: Mapping[str, str],
        deadline: float,
        ranks: int = 0,
    ) -> None:
        self.log, self.verdict, self.seconds = log, "", 0.0
        self._started, self._deadline = time.monotonic(), deadline
        with log.open("a") as output:
            self._processes = [
                subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env={**environment, **place},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
                for place in (_places(ranks) if ranks else [{}])
            ]

    def poll(self) -> None:
        codes = [process.poll() for process in self._processes]
        if any(codes) or None not in codes:
            self.end(FAILED if any(codes) else OK)
        elif time.monotonic() >= self._deadline:
            self.end(OUT_OF_TIME)

    def end(self, verdict: str) -> None:
        if self.verdict:
            return
        self.verdict, self.seconds = verdict, time.monotonic() - self._started
        for process in self._processes:
            # The leader first, or pytest would record the death of its workers as failures.
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def output(self) -> str:
        return self.log.read_text(errors="replace")


def adopt_orphans() -> None:
    """A process that has left its stage's session then stays within reach of sweep()."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def sweep() -> list[int]:
    """Ends all descendants, and returns those that stay. No stage may be running."""
    deadline = time.monotonic() + SWEEP_SECONDS
    while (children := _children()) and time.monotonic() < deadline:
        for child in children:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, os.WNOHANG)
        time.sleep(0.05)
    return children
