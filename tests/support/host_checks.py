"""What must hold for a sharded optimizer's checkpoints under each framework of released_hosts."""

import contextlib
import ctypes
import re
import shutil
from pathlib import Path

import torch
import torch.distributed as dist

from support.released_hosts import Run

RELEASED = Path(__file__).parents[1] / "checkpoints/fec1b6c"
MIB = 2**20
# The first tensor's state is far larger than the buffer.
SIZES = (12 * MIB, *[MIB] * 4)
WEIGHTS, SHARE = 2 * sum(SIZES) // MIB, 12 * sum(SIZES) // 2 // MIB
BUFFER = 32
_M_MMAP_THRESHOLD = -3


def resumes_from_the_release(host, folder, reset=lambda: None):
    def run(name, **options):
        reset()
        return getattr(Run(folder / name, **options), host)()["state"]

    expected = run("straight", steps=4)
    run("halfway", steps=2)
    for number, resume in enumerate([RELEASED / host, folder / "halfway"]):
        for shard in (True, False):
            found = run(f"{number}-{shard}", steps=4, resume=resume, shard=shard)
            assert "master_weight" in found[0]
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def _mib(*keys):
    status = Path("/proc/self/status").read_text()
    return sum(int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in keys) // 1024


def _held():
    ctypes.CDLL(None).malloc_trim(0)
    return _mib("VmRSS")


class _Measured(Run):
    """`peaks` has each phase's resident peak beyond what stays, and mapped files' part in it."""

    def optimizer(self, params):
        optimizer = super().optimizer(params)
        optimizer.register_load_state_dict_post_hook(self._note_mapped)
        return optimizer

    def _note_mapped(self, _=None):
        self.mapped = _mib("RssFile", "RssShmem")

    @contextlib.contextmanager
    def watching(self, phase):
        _held()
        self._note_mapped()
        Path("/proc/self/clear_refs").write_text("5")
        yield
        mapped = max(self.mapped - _mib("RssFile", "RssShmem"), 0)
        vars(self).setdefault("peaks", {})[phase] = (_mib("VmHWM") - _held(), mapped)


def keeps_the_peak_low(host, folder, reset=lambda: None):
    # Otherwise glibc keeps a varying number of freed tensors.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MIB)
    first = _Measured(folder / "first", steps=2, sizes=SIZES)
    second = _Measured(folder / "second", steps=3, sizes=SIZES, resume=first.path)
    for run in (first, second):
        reset()
        getattr(run, host)()
    peaks = second.peaks
    print(
        f"\n{host}, rank {dist.get_rank()}: share {SHARE} MiB, (peak, mapped) {peaks}", flush=True
    )
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    assert peaks["save"][0] <= BUFFER
    # Lightning keeps the checkpoint's weights until it has restored the rest.
    assert peaks["resume"][0] <= SHARE + BUFFER + WEIGHTS * (host == "lightning")
    if "load again" in peaks:
        # The old state is kept until the new one is in place. The system can drop mapped pages.
        peak, mapped = peaks["load again"]
        assert max(peak - mapped, mapped) <= SHARE + BUFFER
