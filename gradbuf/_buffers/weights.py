"""Keeps sharded weights in flat tensors, laid out like the buckets, and gathers them in place."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.utils import dlpack

from gradbuf import _C, _torch
from gradbuf._buffers.bounds import Bounds
from gradbuf._buffers.grads import GradBuffer
from gradbuf._buffers.inventory import Inventory
from gradbuf._buffers.layout import BucketLayout, pack
from gradbuf._comm import CallGuards, CommContext, PendingGathers
from gradbuf._torch import patches


@dataclass(frozen=True)
class _FlatWeights:
    """The weights of one bucket and dtype.

    The commonest dtype has the bucket's own layout, and so its shards. Any other is packed, to
    waste no memory, and only each rank itself knows where its shard lies.
    """

    flat: torch.Tensor
    packed_shard: tuple[int, int] | None

    def gather_packed(self, comm: CommContext) -> _C.Transfer:
        assert self.packed_shard is not None
        # Adding zeros to the bits changes none of them.
        self.flat[: self.packed_shard[0]].zero_()
        self.flat[self.packed_shard[1] :].zero_()
        return comm.sequencer.sum(self.flat.view(torch.int32))


@dataclass(frozen=True)
class _Home:
    """Where the weights of one bucket lie."""

    params: list[torch.nn.Parameter]
    placements: bytes
    bounds: Bounds
    uneven: bool
    flats: list[_FlatWeights]
    """With the commonest dtype first."""
    stored: list[torch.nn.Parameter]
    """Those that have elements, and so a storage of their own."""
    has_dtensors: bool

    def start_gather(self, sequencer: _C.Sequencer) -> _C.Transfer:
        if self.uneven:
            return sequencer.gather_uneven_shards(self.flats[0].flat, self.bounds)
        return sequencer.gather_shards(self.flats[0].flat)


class WeightBuffer:
    def __init__(self, inventory: Inventory, buffer: GradBuffer, comm: CommContext) -> None:
        self._inventory = inventory
        self._buffer = buffer
        self._comm = comm
        self._gathers = PendingGathers(comm.sequencer, inventory.device)
        self._calls = CallGuards()
        self._homes: dict[int, _Home] = {}
        # By bucket: the parts that other ranks write when the slots of `_changed` are stepped.
        self._stale: dict[int, list[torch.Tensor]] = {}
        self._changed: frozenset[int] = frozenset()
        self._lone_users = 0
        # By slot: this rank's shard, flat.
        self.owned: dict[int, torch.Tensor] = {}

    def _params(self, bucket: int) -> list[torch.nn.Parameter]:
        return [self._inventory.entries[slot].param for slot in self._buffer.buckets[bucket].slots]

    def await_gathers(self) -> None:
        self._gathers.await_all()

    def adopt(self) -> None:
        """Moves in the weights that are not here: new or cut anew, or whose `.data` was set."""
        self.await_gathers()
        stand_ins = self._inventory.stand_ins
        for stand_in in stand_ins.by_slot.values():
            stand_in.follow_outer()
        away = [bucket for bucket in range(len(self._buffer.buckets)) if self._is_away(bucket)]
        if away:
            self._inventory.check_unshared_memory(p for b in away for p in self._params(b))
            self._stale = {}
        for bucket in away:
            flats, params = self._move_in(self._buffer.buckets[bucket]), self._params(bucket)
            stored = [param for param in params if param.numel() > 0]
            bounds, uneven = self._buffer.bounds[bucket], bool(self._buffer.uneven_bounds(bucket))
            placed = not stand_ins.by_slot.keys().isdisjoint(self._buffer.buckets[bucket].slots)
            placements = _C.placements(params)
            self._homes[bucket] = _Home(params, placements, bounds, uneven, flats, stored, placed)

    def _is_away(self, bucket: int) -> bool:
        home = self._homes.get(bucket)
        if home is None or home.bounds != self._buffer.bounds[bucket]:
            return True
        return home.placements != _C.placements(home.params)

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
        return sorted(flats, key=lambda weights: weights.packed_shard is not None)

    def _move(self, slot: int, home: torch.Tensor) -> None:
        param, shard = self._inventory.entries[slot].param, self._buffer.shards[slot]
        self.owned[slot] = home[shard.start : shard.stop]
        if param.numel() > 0:
            # A storage of its own, so that saving or copying one weight takes no others along.
            own = dlpack.from_dlpack(dlpack.to_dlpack(home))
            param.data = shard.reshape(own).copy_(param.detach())
            del own
            self._lone_users = _torch.storage_use_count(param)
            if stand_in := self._inventory.stand_ins.by_slot.get(slot):
                stand_in.move_outer()

    def gather(self, buckets: Iterable[int], changed: set[int], overlap: bool) -> None:
        """Collective. With `overlap`, whatever reads a weight next waits for its bucket.

        `changed` has the slots whose weights the step has written.
        """
        if self._comm.buckets is None and self._comm.world == 1:
            return
        order = self._in_forward_order(buckets)
        # These are small, and hold zeros meanwhile, which a reader could not tell from weights.
        packed = [weights for bucket in order for weights in self._homes[bucket].flats[1:]]
        for handle in [weights.gather_packed(self._comm) for weights in packed]:
            self._comm.sequencer.wait(handle)
        module = self._inventory.module() if overlap else None
        if module is not None:
            self._calls.follow(module)
        if overlap and changed != self._changed:
            self._changed, self._stale = frozenset(changed), {}
        homes = {bucket: self._homes[bucket] for bucket in order}
        guarded = {b for b, home in homes.items() if module is not None and self._guardable(home)}
        transfers = {}
        for bucket, home in homes.items():
            if bucket in guarded:
                self._poison(bucket)
            transfers[bucket] = home.start_gather(self._comm.sequencer)
        unguarded = []
        for bucket, transfer in transfers.items():
            launched, params = itertools.repeat(transfer).__next__, homes[bucket].params
            if bucket in guarded:
                self._gathers.expect(launched, params, self._calls.of(params))
            else:
                unguarded.append(self._gathers.expect(launched))
        for gather in unguarded:
            gather.finish()

    def _poison(self, bucket: int) -> None:
        """A reader that slips past the guards then finds NaN, not the last step's weights."""
        if bucket not in self._stale:
            self._stale[bucket] = [part for part in self._stale_parts(bucket) if part.numel() > 0]
        for part in self._stale[bucket]:
            part.fill_(torch.nan)

    def _stale_parts(self, bucket: int) -> Iterator[torch.Tensor]:
        """Unchanged weights are spared: they get the same bits again, and a graph may read them."""
        layout, flat = self._buffer.buckets[bucket], self._homes[bucket].flats[0].flat
        own_start, own_stop = self._buffer.bounds[bucket][self._comm.rank : self._comm.rank + 2]
        spans = zip(layout.slots, layout.offsets, (*layout.offsets[1:], layout.numel), strict=True)
        for stale, run in itertools.groupby(spans, key=lambda span: span[0] in self._changed):
            if stale:
                bounds = [bound for _, *span in run for bound in span]
                yield flat[bounds[0] : min(bounds[-1], own_start)]
                yield flat[max(bounds[0], own_stop) : bounds[-1]]

    def _guardable(self, home: _Home) -> bool:
        """No guard sees TorchScript, or another tensor over a weight, as in a kept state_dict()."""
        if home.has_dtensors:
            return False
        if self._calls.scripted and not self._calls.scripted.isdisjoint(map(id, home.params)):
            return False
        return max(_torch.storage_use_counts(home.stored), default=0) <= self._lone_users

    def _in_forward_order(self, buckets: Iterable[int]) -> list[int]:
        # All ranks launched the buckets of the last sync in the same order.
        launched = self._comm.sequencer.record(self._buffer.reducer).buckets
        return sorted(buckets, key=lambda b: -(launched[b].position if b < len(launched) else b))
