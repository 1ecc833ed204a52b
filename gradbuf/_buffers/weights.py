"""Keeps sharded weights in flat tensors, laid out like the buckets, and gathers them in place."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.utils import dlpack

from gradbuf import _C, _torch
from gradbuf._buffers.grads import GradBuffer
from gradbuf._buffers.inventory import Inventory
from gradbuf._buffers.layout import BucketLayout, pack
from gradbuf._comm import CommContext, Gather, PendingGathers
from gradbuf._torch import patches


@dataclass(frozen=True)
class _FlatWeights:
    """The weights of one bucket and dtype.

    The commonest dtype has the bucket's own layout, so that the ranks' shards are equal. Any other
    is packed, to waste no memory, and its shards differ in size.
    """

    flat: torch.Tensor
    uneven_shard: tuple[int, int] | None

    def gather_unevenly(self, comm: CommContext) -> _C.Transfer:
        assert self.uneven_shard is not None
        # Adding zeros to the bits changes none of them.
        self.flat[: self.uneven_shard[0]].zero_()
        self.flat[self.uneven_shard[1] :].zero_()
        return comm.sequencer.sum(self.flat.view(torch.int32))


def _address(param: torch.Tensor) -> tuple[int, torch.dtype, tuple[int, ...]]:
    return param.data_ptr(), param.dtype, param.stride()


class WeightBuffer:
    def __init__(self, inventory: Inventory, buffer: GradBuffer, comm: CommContext) -> None:
        self._inventory = inventory
        self._buffer = buffer
        self._comm = comm
        self._gathers = PendingGathers(comm.sequencer, inventory.device)
        # By bucket, with the evenly sharded dtype first.
        self._flats: dict[int, list[_FlatWeights]] = {}
        self._homes: dict[int, list[object]] = {}
        self._lone_users = 0
        # By slot: this rank's shard, flat.
        self.owned: dict[int, torch.Tensor] = {}

    def _params(self, bucket: int) -> list[torch.nn.Parameter]:
        return [self._inventory.entries[slot].param for slot in self._buffer.buckets[bucket].slots]

    def await_gathers(self) -> None:
        self._gathers.await_all()

    def adopt(self) -> None:
        """Moves in the weights that are not here: new ones, and those whose `.data` was set."""
        self.await_gathers()
        buckets = range(len(self._buffer.buckets))
        away = [b for b in buckets if self._homes.get(b) != list(map(_address, self._params(b)))]
        if away:
            self._inventory.check_unshared_memory(p for b in away for p in self._params(b))
        for bucket in away:
            self._flats[bucket] = self._move_in(self._buffer.buckets[bucket])
            self._homes[bucket] = list(map(_address, self._params(bucket)))

    def _move_in(self, bucket: BucketLayout) -> list[_FlatWeights]:
        by_dtype: dict[torch.dtype, dict[int, int]] = collections.defaultdict(dict)
        numels = {slot: self._inventory.entries[slot].param.numel() for slot in bucket.slots}
        for slot, offset in zip(bucket.slots, bucket.offsets, strict=True):
            by_dtype[self._inventory.entries[slot].param.dtype][slot] = offset
        commonest = max(by_dtype, key=lambda dtype: sum(numels[slot] for slot in by_dtype[dtype]))
        flats = []
        for dtype, offsets in by_dtype.items():
            numel, shard = bucket.numel, None
            if dtype != commonest:
                offsets, numel = pack({slot: numels[slot] for slot in offsets})
                shards = [(offset, self._buffer.shards[slot]) for slot, offset in offsets.items()]
                bounds = [at + end for at, p in shards if p.numel for end in (p.start, p.stop)]
                shard = (min(bounds, default=0), max(bounds, default=0))
            flat = torch.zeros(numel, dtype=dtype, device=self._inventory.device)
            patches.allow_sharing_parts(flat)
            for slot, offset in offsets.items():
                self._move(slot, flat[offset : offset + numels[slot]])
            flats.append(_FlatWeights(flat, shard))
        return sorted(flats, key=lambda weights: weights.uneven_shard is not None)

    def _move(self, slot: int, home: torch.Tensor) -> None:
        param, shard = self._inventory.entries[slot].param, self._buffer.shards[slot]
        self.owned[slot] = home[shard.start : shard.stop]
        if param.numel() > 0:
            # A storage of its own, so that saving or copying one weight takes no others along.
            own = dlpack.from_dlpack(dlpack.to_dlpack(home))
            param.data = shard.reshape(own).copy_(param.detach())
            del own
            self._lone_users = _torch.storage_use_count(param)

    def gather(self, buckets: Iterable[int], changed: set[int], overlap: bool) -> None:
        """Collective. With `overlap`, whatever reads a weight next waits for its bucket.

        `changed` has the slots whose weights the step has written.
        """
        if self._comm.buckets is None and self._comm.world == 1:
            return
        order = self._in_forward_order(buckets)
        # These are small, and hold zeros meanwhile, which a reader could not tell from weights.
        uneven = [weights for bucket in order for weights in self._flats[bucket][1:]]
        for handle in [weights.gather_unevenly(self._comm) for weights in uneven]:
            self._comm.sequencer.wait(handle)
        gathers = []
        for bucket in order:
            if overlap:
                self._poison(bucket, changed)
            handle = self._comm.sequencer.gather_shards(self._flats[bucket][0].flat)
            gathers.append(Gather(self._params(bucket), handle))
        module = self._inventory.module()
        unguarded = gathers
        if overlap and module is not None:
            unguarded = self._unguardable(gathers, module)
        self._gathers.expect(gathers, unguarded, module)

    def _poison(self, bucket: int, changed: set[int]) -> None:
        """A reader that slips past the guards then finds NaN, not the last step's weights.

        Unchanged weights are spared: the gather rewrites the same bits, and a graph may read them.
        """
        layout, flat = self._buffer.buckets[bucket], self._flats[bucket][0].flat
        own_start, own_stop = layout.shard(self._comm.rank, self._comm.world)
        spans = zip(layout.slots, layout.offsets, (*layout.offsets[1:], layout.numel), strict=True)
        for stale, run in itertools.groupby(spans, key=lambda span: span[0] in changed):
            if stale:
                bounds = [bound for _, *span in run for bound in span]
                flat[bounds[0] : min(bounds[-1], own_start)].fill_(torch.nan)
                flat[max(bounds[0], own_stop) : bounds[-1]].fill_(torch.nan)

    def _unguardable(self, gathers: Sequence[Gather], module: torch.nn.Module) -> list[Gather]:
        """No guard sees TorchScript, or another tensor over a weight, as in a kept state_dict()."""
        scripts = (child for child in module.modules() if isinstance(child, torch.jit.ScriptModule))
        scripted = {id(param) for script in scripts for param in script.parameters(recurse=False)}

        def exposed(param: torch.Tensor) -> bool:
            aliased = param.numel() > 0 and _torch.storage_use_count(param) > self._lone_users
            return aliased or id(param) in scripted

        return [gather for gather in gathers if any(map(exposed, gather.params))]

    def _in_forward_order(self, buckets: Iterable[int]) -> list[int]:
        # All ranks launched the buckets of the last sync in the same order.
        launched = self._comm.sequencer.record(self._buffer.reducer).buckets
        return sorted(buckets, key=lambda b: -(launched[b].position if b < len(launched) else b))
