"""The fp32 buffer, and the attributes that it puts on parameters."""

from __future__ import annotations

import collections
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from gradbuf import _C
from gradbuf._buffers.bounds import Bounds, cut_buckets, even_bounds, rank_at
from gradbuf._buffers.inventory import Entry, Inventory
from gradbuf._buffers.layout import BucketLayout, Layout, sum_dtype
from gradbuf._buffers.shard import Shard
from gradbuf._buffers.sharded_grad import ShardedGrad
from gradbuf._comm import CommContext
from gradbuf._torch import patches

_ATTRIBUTES = ("main_grad", "__getstate__")


def _state_without_buffer(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if key not in _ATTRIBUTES}


class GradBuffer:
    """One contiguous segment, and further ones for wide dtypes and for unfrozen parameters."""

    def __init__(
        self, inventory: Inventory, reducer: _C.Reducer, layout: Layout, comm: CommContext
    ) -> None:
        self._entries = inventory.entries
        self._device = inventory.device
        self.reducer = reducer
        self._layout = layout
        self._comm = comm
        self._rank = comm.rank
        self._world = comm.world
        self._resume_local_sums = functools.partial(comm.sequencer.resume_local_sums, reducer)
        # Unfrozen slots that have a `main_grad` of their own until the next sync.
        self._provisional: set[int] = set()
        self.segments: list[torch.Tensor] = []
        self.buckets: list[BucketLayout] = []
        # By bucket, once sharded.
        self.bounds: list[Bounds] = []
        # The slots that must each lie whole on one rank.
        self.kept_whole: frozenset[int] = frozenset()
        # By slot. `owned` is what a sync leaves valid: all of `main_grad`, or a flat shard of it.
        self.owned: dict[int, torch.Tensor] = {}
        self.shards: dict[int, Shard] = {}
        self._unsharded: dict[int, torch.Tensor] = {}
        self._sharded_grads: dict[int, ShardedGrad] = {}
        self._has_sharded_grads = False
        self._lone_references = 0
        self._plans: list[list[BucketLayout]] = []
        # By plan.
        self._sum_dtypes: list[torch.dtype] = []
        self._grad_dtypes: dict[int, torch.dtype | None] = {}

    @property
    def allocated(self) -> list[Entry]:
        return [self._entries[slot] for bucket in self.buckets for slot in bucket.slots]

    def holds(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, ShardedGrad):
            return True
        inside = (0 <= tensor.data_ptr() - s.data_ptr() < s.nbytes for s in self.segments)
        return tensor.layout == torch.strided and any(inside)

    def is_cut_as_by(self, layout: Layout) -> bool:
        """The same on all ranks."""
        slots = ([slot for bucket in plan for slot in bucket.slots] for plan in self._plans)
        segments = ({slot: self._entries[slot].param for slot in sorted(own)} for own in slots)
        return self._plans == [layout.plan(params, self._world) for params in segments]

    def _travels_as(self, param: torch.Tensor) -> torch.dtype:
        return sum_dtype(param)

    def allocate(self, slots: Sequence[int]) -> None:
        """A segment for each dtype that buckets travel in. The largest goes first."""
        by_dtype: dict[torch.dtype, list[int]] = collections.defaultdict(list)
        for slot in slots:
            by_dtype[self._travels_as(self._entries[slot].param)].append(slot)
        for own in sorted(by_dtype.values(), key=self._numel_of, reverse=True):
            self._allocate_segment(own)

    def _numel_of(self, slots: Iterable[int]) -> int:
        return sum(self._entries[slot].param.numel() for slot in slots)

    def _allocate_segment(self, slots: Sequence[int]) -> None:
        plan = self._layout.plan({slot: self._entries[slot].param for slot in slots}, self._world)
        self._plans.append(plan)
        self._sum_dtypes.append(sum_dtype(self._entries[slots[0]].param))
        if self.reducer.sharded:
            self.bounds = self._cut()
        homes = self._add_segment(plan, self._sum_dtypes[-1], first=len(self.buckets))
        for bucket, (flat, offsets) in zip(plan, homes, strict=True):
            main_grads = self.reducer.add_bucket(flat, bucket.slots, offsets)
            self.buckets.append(bucket)
            self._equip(len(self.buckets) - 1, main_grads)

    def _stored_range(self, index: int, bucket: BucketLayout) -> tuple[int, int]:
        """The part of a bucket for which this rank has memory."""
        return 0, bucket.numel

    def _own_range(self, index: int) -> tuple[int, int]:
        return self.bounds[index][self._rank], self.bounds[index][self._rank + 1]

    def _add_segment(
        self, plan: Sequence[BucketLayout], dtype: torch.dtype, first: int
    ) -> list[tuple[torch.Tensor, list[int]]]:
        """Returns each bucket's memory, and its slots' offsets from the start of that."""
        ranges = [self._stored_range(index, bucket) for index, bucket in enumerate(plan, first)]
        sizes = [stop - start for start, stop in ranges]
        # Generation often runs in inference mode, whose tensors could not be written later.
        with torch.inference_mode(False):
            memory = torch.empty(sum(sizes), dtype=torch.float32, device=self._device)
            self.segments.append(patches.allow_sharing_parts(_C.prefer_huge_pages(memory).zero_()))
            starts = itertools.accumulate(sizes, initial=0)
            spans = zip(starts, sizes, strict=False)
            flats = [memory.narrow(0, at, size).view(dtype) for at, size in spans]
        width, placed = dtype.itemsize // 4, zip(plan, ranges, strict=True)
        offsets = ([(at - start) // width for at in b.offsets] for b, (start, _) in placed)
        return list(zip(flats, offsets, strict=True))

    def _set_main_grad(self, slot: int, main_grad: torch.Tensor) -> None:
        attributes = vars(self._entries[slot].param)
        attributes["main_grad"] = main_grad
        # Pickling a parameter stores its attributes, and with main_grad the whole buffer.
        attributes["__getstate__"] = functools.partial(_state_without_buffer, attributes)

    def show_main_grad(self, slot: int, main_grad: torch.Tensor) -> None:
        # Another wrapper's attribute stays, and the sync will refuse the shared parameter.
        if "main_grad" not in vars(self._entries[slot].param):
            self._provisional.add(slot)
            self._set_main_grad(slot, main_grad)

    def _equip(self, index: int, main_grads: Sequence[torch.Tensor]) -> None:
        for slot, main_grad in zip(self.buckets[index].slots, main_grads, strict=True):
            self.owned[slot] = main_grad
            self._set_main_grad(slot, main_grad)
        if self.reducer.sharded:
            self._shard(index)

    def use_fp32_grads(self, slots: Iterable[int]) -> None:
        for slot in slots:
            param = self._entries[slot].param
            self.reducer.use_fp32_grad(slot)
            if param.grad_dtype != torch.float32 and slot not in self._grad_dtypes:
                # None admits an fp32 `.grad`. float32 would too, but would make autograd cast.
                self._grad_dtypes[slot] = param.grad_dtype
                param.grad_dtype = None

    def shard(self, sharded_grads: bool) -> None:
        self._has_sharded_grads = sharded_grads
        self.reducer.sharded = True
        self.bounds = self._cut()
        for index in range(len(self.buckets)):
            self._shard(index)

    def keep_whole(self, slots: Iterable[int]) -> None:
        """Call shard() next. Collective if the buffer is sharded already, so as to lose nothing."""
        self.kept_whole = self.kept_whole.union(slots)
        if self.reducer.sharded:
            pairs = enumerate(zip(self.bounds, self._cut(), strict=True))
            if moved := [index for index, (before, after) in pairs if before != after]:
                self._spread_shards(moved)

    def holder_of(self, bucket: int, offset: int) -> int:
        """The rank that has the slot at this offset, which is kept whole."""
        return rank_at(self.bounds[bucket], offset)

    def uneven_bounds(self, bucket: int) -> Bounds:
        """Empty if the shards are equal."""
        bounds = self.bounds[bucket]
        return () if bounds == even_bounds(self.buckets[bucket].numel, self._world) else bounds

    def _cut(self) -> list[Bounds]:
        numels = {slot: self._entries[slot].param.numel() for slot in self.kept_whole}
        return cut_buckets(self._plans, numels, self._world)

    def _spread_shards(self, buckets: Iterable[int]) -> None:
        """Collective. Leaves the gradients of these buckets right for whoever owns them next."""
        grads = self.reducer.grads(list(self.shards))
        if self._on_any_rank(grads.left_local):
            # A sync is still to come, and local sums do not depend on the cut.
            return self._resume_local_sums()
        for index in buckets if self._on_any_rank(grads.present) else ():
            for slot, whole in self._joined(self.buckets[index], self.owned, self.shards):
                self._unsharded[slot].copy_(self.shards[slot].reshape(whole))

    def _on_any_rank(self, flag: bool) -> bool:
        return bool(self._comm.sum(torch.tensor([flag], dtype=torch.int32).to(self._device)))

    def _joined(
        self, bucket: BucketLayout, owned: Mapping[int, torch.Tensor], shards: Mapping[int, Shard]
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Collective. The whole of each of the bucket's sharded gradients, flat."""
        flat = torch.zeros(bucket.numel, device=self._device)
        placed = zip(bucket.slots, bucket.offsets, strict=True)
        valid = [(slot, at) for slot, at in placed if self._shows_sharded_grad(slot)]
        for slot, at in valid:
            flat[at:][shards[slot].start : shards[slot].stop] = owned[slot]
        # Adding zeros to the bits changes none of them.
        self._comm.sum(flat.view(torch.int32))
        return ((slot, flat[at : at + self._entries[slot].param.numel()]) for slot, at in valid)

    def _shows_sharded_grad(self, slot: int) -> bool:
        return isinstance(self._entries[slot].param.grad, ShardedGrad)

    def _shard(self, index: int) -> None:
        bucket, (start, stop) = self.buckets[index], self._own_range(index)
        self.reducer.set_uneven_bounds(index, self.uneven_bounds(index))
        if self._has_sharded_grads:
            self.use_fp32_grads(bucket.slots)
        for slot, offset in zip(bucket.slots, bucket.offsets, strict=True):
            # Zeroing `.grad` must not look like a write into `main_grad`, hence `.data`.
            whole = self._unsharded.setdefault(slot, self.owned[slot].data)
            shard = self.shards[slot] = Shard.of(whole, start - offset, stop - offset)
            self.owned[slot] = shard.cut(whole)
            if self._has_sharded_grads:
                self._show_sharded_grad(slot)
            else:
                self.reducer.shard(slot, None, shard.start, shard.stop)

    def _new_sharded_grad(self, slot: int) -> ShardedGrad:
        return ShardedGrad(self._entries[slot].name, self._unsharded[slot], self._resume_local_sums)

    def _show_sharded_grad(self, slot: int) -> None:
        """Gives it to the reducer, with the slot's present shard."""
        shard, is_new = self.shards[slot], slot not in self._sharded_grads
        if is_new:
            self._sharded_grads[slot] = self._new_sharded_grad(slot)
        self.reducer.shard(slot, self._sharded_grads[slot], shard.start, shard.stop)
        if is_new:
            self._lone_references = self._references(slot)

    def is_nonzero(self, slot: int) -> bool:
        """Of a slot whose `.grad` is sharded."""
        return bool(self._unsharded[slot].any())

    def _references(self, slot: int) -> int:
        return sys.getrefcount(self._sharded_grads[slot])

    def renew_sharded_grads(self, slots: Sequence[int]) -> None:
        """Replaces those that the user has kept, which would otherwise edit the next gradient."""
        for slot in slots:
            if self._references(slot) > self._lone_references:
                self._sharded_grads.pop(slot).retire()
                self._show_sharded_grad(slot)

    def drop_memory(self) -> None:
        """The reducer must have dropped its own references."""
        for entry in self.allocated:
            vars(entry.param).pop("main_grad", None)
        self.segments = []
        self.owned = {}
        self._unsharded = {}
        self._sharded_grads = {}

    def restore_memory(self) -> None:
        if self.segments:
            return
        homes: list[tuple[torch.Tensor, list[int]]] = []
        for plan, dtype in zip(self._plans, self._sum_dtypes, strict=True):
            homes += self._add_segment(plan, dtype, first=len(homes))
        with torch.inference_mode(False):
            for index, (flat, offsets) in enumerate(homes):
                self._equip(index, self.reducer.refill_bucket(index, flat, offsets))

    def release(self) -> None:
        """Leaves the parameters as plain autograd expects them, with their whole gradients."""
        for slot in self._provisional.union(*(bucket.slots for bucket in self.buckets)):
            param = self._entries[slot].param
            for attribute in _ATTRIBUTES:
                vars(param).pop(attribute, None)
            grad, param.grad = param.grad, None
            if slot in self._grad_dtypes:
                param.grad_dtype = self._grad_dtypes[slot]
            if grad is not None and grad.shape == param.shape and not isinstance(grad, ShardedGrad):
                param.grad = grad.to(param.grad_dtype or grad.dtype, copy=self.holds(grad))
        self.buckets, self._provisional = [], set()
        self.drop_memory()
