"""Ranks that claim different nodes, and a count of the bytes that would cross between them."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradbuf._comm import communicators, nodes

# gradbuf's communicators for buckets, each with its ranks.
_members = {}


@contextlib.contextmanager
def placed(rank, names, end=dist.destroy_process_group):
    """Gives a new group of all ranks, in which rank r is on the node names[r]."""
    real = communicators.new_like

    def new_like(parent, device, store, purpose, members=None):
        group = real(parent, device, store, purpose, members)
        _members[group] = members or range(rank.world)
        return group

    group = dist.new_group()
    with (
        mock.patch.object(nodes, "identity", lambda: names[rank.index]),
        mock.patch.object(communicators, "new_like", new_like),
    ):
        yield group
    _members.clear()
    dist.barrier()
    end(group)


class BytesLeaving(TorchDispatchMode):
    """Sees gradbuf's collectives. A ring counts as passing through each node once, as NCCL's do."""

    def __init__(self, rank, names):
        super().__init__()
        self._rank, self._names, self._bytes = rank, names, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            if members := _members.get(dist.ProcessGroup.unbox(boxed)):
                self._bytes += self._count(operator.__name__, args, members)
        return operator(*args, **kwargs or {})

    def _count(self, collective, args, members):
        if collective.startswith("alltoall") and (splits := args[4]):
            own, parts = self._names[self._rank.index], zip(members, splits, strict=True)
            return args[1].element_size() * sum(n for to, n in parts if self._names[to] != own)
        nbytes = max(leaf.nbytes for leaf in tree_leaves(args) if torch.is_tensor(leaf))
        return nbytes * self._share(collective, members)

    def _share(self, collective, members):
        here = sum(self._names[member] == self._names[self._rank.index] for member in members)
        elsewhere = 1 - here / len(members)
        # gradbuf broadcasts only to gather, once from each member.
        if collective.startswith(("alltoall", "broadcast")):
            return elsewhere
        laps = 2 if collective.startswith("allreduce") else 1
        return laps * (1 - 1 / len(members)) / here if elsewhere else 0

    def of_this_node(self):
        """Collective."""
        counts = self._rank.gather(torch.tensor([float(self._bytes)], device=self._rank.device))
        own = self._names[self._rank.index]
        return sum(c.item() for c, name in zip(counts, self._names, strict=True) if name == own)
