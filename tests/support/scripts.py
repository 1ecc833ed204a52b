"""Runs ranks as ordinary scripts, for tests in which a process must die or exit."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from support.ranks import LOOPBACK

ROOT = Path(__file__).resolve().parents[2]

PRELUDE = """
import os, signal, sys, time
import torch, torch.distributed as dist
import gradbuf

rank, world = int(sys.argv[1]), int(sys.argv[2])
device = torch.device("sim" if hasattr(torch, "sim") else "cpu")
backend = dist.get_default_backend_for_device(device)
dist.init_process_group(backend, store=dist.FileStore(sys.argv[3]), rank=rank, world_size=world)
model = gradbuf.DistributedDataParallel(
    torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(4)]).to(device),
    bucket_cap_mb=0.0005
)

def step():
    model(torch.ones(8, device=device)).sum().backward()

step()
"""


def environment(**changes):
    return os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"} | changes


@contextlib.contextmanager
def ranks_running(script, world, folder, simulated=False):
    """The group has torch's default timeout of 30 minutes, so waiting it out fails a test."""
    code = PRELUDE + textwrap.dedent(script)
    if simulated:
        code = "import simulator; simulator.install()\n" + code
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code, str(rank), str(world), str(folder / "store")],
            cwd=ROOT,
            env=environment(PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "tests")])),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(world)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            with process:
                process.kill()


def outcome(process):
    output, _ = process.communicate(timeout=120)
    return process.returncode, output
