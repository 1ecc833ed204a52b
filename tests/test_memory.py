"""Memory stays flat over a long run."""

import ctypes
import gc
import sys

import pytest
import torch
from support.oracle import Stack, batch, loss_of, wrap
from support.ranks import on_ranks

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


def bytes_and_objects_in_use():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return info.uordblks + info.hblkhd, sys.getallocatedblocks()


@pytest.mark.host
@pytest.mark.heavy
@on_ranks(2)
def test_10000_steps(rank):
    model = wrap(Stack(depth=3, dtype=torch.bfloat16), bucket_cap_mb=0.001)
    x = batch(rank)

    def train(steps):
        for step in range(steps):
            # Every 40th step has late gradients: by then the last nested one is forgotten.
            route = [(step + rank.index) % 2, 2]
            loss_of(model(x, route, reentrant=step % 40 == 0)).backward()
            model.zero_grad()

    # torch's flight recorder keeps the last 2,000 collectives.
    train(1000)
    before = bytes_and_objects_in_use()
    train(10_000)
    grown = [now - then for now, then in zip(bytes_and_objects_in_use(), before, strict=True)]
    print(f"rank {rank.index} grew by {grown[0]} bytes and {grown[1]} Python objects")
    # The smallest possible leak, one 32-byte block or one object a step, is several times this.
    assert grown[0] < 100_000 and grown[1] < 1000
