"""A process group that exposes any touch of a tensor in flight.

From the call until a random later moment, at the latest wait(), the tensor holds noise. A read in
that time gives a wrong gradient, and a write is found when the noise is checked.
"""

import functools
import random

import torch
import torch.distributed as dist


class _LateWork(dist.Work):
    """start(copy) begins to turn a copy of the tensor into its result, up to finish(copy)."""

    def __init__(self, tensor, start, generator, finish=lambda copy: copy):
        super().__init__()
        self._tensor = tensor
        self._result = tensor.clone()
        self._work = start(self._result)
        self._finish = finish
        self._noise = torch.empty(tensor.shape).uniform_(1e3, 1e4, generator=generator).to(tensor)
        tensor.copy_(self._noise)

    def arrived(self):
        return self._work is None or self._work.is_completed()

    def wait(self, timeout=None):
        if self._work is not None:
            self._work.wait()
            self._work = None
            assert torch.equal(self._tensor, self._noise), "a tensor in flight was written to"
            self._tensor.copy_(self._finish(self._result))
        return True


class LateGroup(dist.ProcessGroup):
    def __init__(self, store, rank, world, timeout):
        super().__init__(rank, world)
        self._gloo = dist.ProcessGroupGloo(store, rank, world, timeout)
        self._random = random.Random(rank)
        self._generator = torch.Generator().manual_seed(rank)
        self._flying = []
        self.all_reduces = self.reduce_scatters = 0

    def getBackendName(self):
        return "late"

    def _start(self, tensor, start, **options):
        for work in self._flying:
            if work.arrived() and self._random.random() < 0.3:
                work.wait()
        self._flying = [work for work in self._flying if work._work is not None]
        self._flying.append(_LateWork(tensor, start, self._generator, **options))
        return self._flying[-1]

    def _shard(self, flat):
        return flat.chunk(self.size())[self.rank()]

    def allreduce(self, tensors, options):
        self.all_reduces += 1
        return self._start(tensors[0], lambda copy: self._gloo.allreduce([copy], options))

    def reduce_scatter_tensor_coalesced(self, shards, wholes, options):
        """As NCCL does in place, it leaves the other ranks' shards as they were sent."""
        assert shards[0].data_ptr() == self._shard(wholes[0]).data_ptr()
        self.reduce_scatters += 1
        sent = wholes[0].clone()

        def finish(total):
            self._shard(sent).copy_(self._shard(total))
            return sent

        return self._start(wholes[0], lambda copy: self._gloo.allreduce([copy]), finish=finish)

    def allgather_into_tensor_coalesced(self, wholes, shards, options):
        assert shards[0].data_ptr() == self._shard(wholes[0]).data_ptr()

        def start(copy):
            return self._gloo.allgather([list(copy.chunk(self.size()))], [shards[0].clone()])

        return self._start(wholes[0], start)

    def alltoall_base(self, received, sent, received_splits, sent_splits, options):
        def start(copy):
            return self._gloo.alltoall_base(copy, sent.clone(), received_splits, sent_splits)

        return self._start(received, start)

    def broadcast(self, tensors, options):
        return self._gloo.broadcast(tensors, options)


@functools.cache
def late_group():
    """Collective the first time. An accelerator's own back end acts late already."""
    if "cpu:" not in dist.get_backend_config():
        return dist.new_group()
    dist.Backend.register_backend("late", LateGroup, devices=["cpu", "cuda"])
    return dist.new_group(backend="late")
