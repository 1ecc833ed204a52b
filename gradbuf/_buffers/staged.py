"""The gradients' memory under shard_grads: this rank's shard of each bucket, and nothing else."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from gradbuf import _C
from gradbuf._buffers.aliasing import is_dense
from gradbuf._buffers.grads import GradBuffer
from gradbuf._buffers.inventory import Inventory
from gradbuf._buffers.layout import BucketLayout, Layout
from gradbuf._buffers.shard import Shard
from gradbuf._buffers.staged_grad import AbsentMainGrad, StagedGrad, StagedValues
from gradbuf._comm import CommContext


class StagedBuffer(GradBuffer):
    def __init__(
        self, inventory: Inventory, reducer: _C.Reducer, layout: Layout, comm: CommContext
    ) -> None:
        super().__init__(inventory, reducer, layout, comm)
        reducer.sharded = True
        self._values: dict[int, StagedValues] = {}

    def _travels_as(self, param: torch.Tensor) -> torch.dtype:
        return param.dtype

    def _stored_range(self, index: int, bucket: BucketLayout) -> tuple[int, int]:
        return self._own_range(index)

    def _set_main_grad(self, slot: int, main_grad: torch.Tensor) -> None:
        entry = self._entries[slot]
        super()._set_main_grad(slot, AbsentMainGrad(entry.name, entry.param))

    def shard(self, sharded_grads: bool) -> None:
        """It has been from the start."""

    def keep_whole(self, slots: Iterable[int]) -> None:
        """Collective. The shards move to new memory, with their values."""
        self.kept_whole = self.kept_whole.union(slots)
        if (bounds := self._cut()) == self.bounds:
            return
        present = self._on_any_rank(self.reducer.grads(list(self.shards)).present)
        owned, shards = dict(self.owned) if present else {}, dict(self.shards)
        self.bounds, self.segments = bounds, []
        self.restore_memory()
        for bucket in self.buckets if present else ():
            for slot, whole in self._joined(bucket, owned, shards):
                self.owned[slot].copy_(whole[self.shards[slot].start : self.shards[slot].stop])

    def _shard(self, index: int) -> None:
        bucket, (start, stop) = self.buckets[index], self._own_range(index)
        self.reducer.set_uneven_bounds(index, self.uneven_bounds(index))
        self.use_fp32_grads(bucket.slots)
        for slot, offset in zip(bucket.slots, bucket.offsets, strict=True):
            param = self._entries[slot].param
            dense = param if is_dense(param) else torch.empty(param.shape, device="meta")
            shard = self.shards[slot] = Shard.of(dense, start - offset, stop - offset)
            # The optimizer's writes must not look like a layer's, hence `.data`.
            owned = self.owned[slot] = self.owned[slot].data
            new = StagedValues(self.reducer, slot, shard, owned, self._comm)
            values = self._values.setdefault(slot, new)
            values.shard, values.owned = shard, owned
            self._show_sharded_grad(slot)

    def _new_sharded_grad(self, slot: int) -> StagedGrad:
        return StagedGrad.of(self._entries[slot].name, self._values[slot])

    def is_nonzero(self, slot: int) -> bool:
        """Or may be on another rank."""
        staged = self.reducer.staged_slot(slot)
        return bool(staged.lineage or staged.has_extra)

    def drop_memory(self) -> None:
        for grad in self._sharded_grads.values():
            grad.retire()
        self._values = {}
        super().drop_memory()
