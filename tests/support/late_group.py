"""A process group that exposes any touch of a tensor in flight.

From the call until a random later moment, at the latest wait(), the tensor holds noise. A read in
that time gives a wrong gradient, and a write is found when the noise is checked.
"""

import functools
import random

import torch
import torch.distributed as dist


class _LateWork(dist.Work):
    def __init__(self, tensor, start, generator):
        super().__init__()
        self._tensor = tensor
        self._result = tensor.clone()
        self._work = start(self._result)
        self._noise = torch.empty(tensor.shape).uniform_(1e3, 1e4, generator=generator).to(tensor)
        tensor.copy_(self._noise)

    def arrived(self):
        return self._work is None or self._work.is_completed()

    def wait(self, timeout=None):
        if self._work is not None:
            self._work.wait()
            self._work = None
            assert torch.equal(self._tensor, self._noise), "a tensor in flight was written to"
            self._tensor.copy_(self._result)
        return True


class LateGroup(dist.ProcessGroup):
    def __init__(self, store, rank, world, timeout):
        super().__init__(rank, world)
        self._gloo = dist.ProcessGroupGloo(store, rank, world, timeout)
        self._random = random.Random(rank)
        self._generator = torch.Generator().manual_seed(rank)
        self._flying = []
        self.all_reduces = 0

    def getBackendName(self):
        return "late"

    def allreduce(self, tensors, options):
        for work in self._flying:
            if work.arrived() and self._random.random() < 0.3:
                work.wait()
        self._flying = [work for work in self._flying if work._work is not None]
        self.all_reduces += 1
        work = _LateWork(
            tensors[0], lambda copy: self._gloo.allreduce([copy], options), self._generator
        )
        self._flying.append(work)
        return work

    def broadcast(self, tensors, options):
        return self._gloo.broadcast(tensors, options)


@functools.cache
def late_group():
    """Collective the first time."""
    dist.Backend.register_backend("late", LateGroup, devices=["cpu", "cuda"])
    return dist.new_group(backend="late")
