"""Lays out gradients as Megatron Core's optimizers expect: a buffer for each kind of parameter."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradbuf._buffers import BucketCaps, BucketLayout, round_up

_PARAM_ALIGNMENT = 64
_BUCKET_ALIGNMENT = 128
_BUS_ALIGNMENT = 2**16


@dataclass(frozen=True)
class Kind:
    dtype: torch.dtype
    expert: bool

    @staticmethod
    def of(param: torch.Tensor) -> Kind:
        return Kind(param.dtype, not getattr(param, "allreduce", True))


@dataclass(frozen=True)
class CoreBucket(BucketLayout):
    numel_unpadded: int


@dataclass(frozen=True)
class CoreLayout:
    """Sharded, it is Core's own to the element, since the optimizer's checkpoints depend on it."""

    bucket_size: int | None
    sharded: bool
    pad_for_bus: bool
    given: Any = None
    """The FullParamLayout that Core's loop may have made."""

    def describe(self) -> str:
        return (
            f"bucket_size={self.bucket_size}, use_distributed_optimizer={self.sharded}, "
            f"pad_buckets_for_high_nccl_busbw={self.pad_for_bus}"
        )

    def plan(self, params: Mapping[int, torch.Tensor], world: int) -> list[BucketLayout]:
        by_kind: dict[Kind, dict[int, torch.Tensor]] = {}
        for slot, param in params.items():
            by_kind.setdefault(Kind.of(param), {})[slot] = param
        buckets: list[BucketLayout] = []
        start = 0
        for alike in by_kind.values():
            for bucket in self._plan_kind(alike, world):
                buckets.append(dataclasses.replace(bucket, start=start))
                start += bucket.numel
        return buckets

    def _plan_kind(self, params: dict[int, torch.Tensor], world: int) -> Iterator[CoreBucket]:
        if not self.sharded:
            return self._plan_freely(params, world)
        for buffer in self.given.layouts.values() if self.given else ():
            if set(buffer.param_index_map) == set(params.values()):
                return _converted(buffer, params, world)
        return self._plan_like_core(params, world)

    def _plan_freely(self, params: dict[int, torch.Tensor], world: int) -> Iterator[CoreBucket]:
        caps = BucketCaps((self.bucket_size or 2**62,), taper=self.bucket_size is not None)
        for bucket in caps.plan(params, world):
            end = bucket.offsets[-1] + params[bucket.slots[-1]].numel()
            yield CoreBucket(0, bucket.numel, bucket.slots, bucket.offsets, end)

    def _plan_like_core(self, params: dict[int, torch.Tensor], world: int) -> Iterator[CoreBucket]:
        multiple = math.lcm(world, _BUCKET_ALIGNMENT, _BUS_ALIGNMENT if self.pad_for_bus else 1)
        offsets: dict[int, int] = {}
        end = 0

        def close(unpadded: int) -> CoreBucket:
            slots, starts = tuple(offsets), tuple(offsets.values())
            offsets.clear()
            return CoreBucket(0, round_up(unpadded, multiple), slots, starts, unpadded)

        for slot, param in reversed(params.items()):
            # Two pipeline stages add up their shards of it, so both must cut it alike.
            alone = getattr(param, "shared_embedding", False)
            if alone and offsets:
                yield close(round_up(end, _PARAM_ALIGNMENT))
            offsets[slot] = round_up(end, _PARAM_ALIGNMENT) if offsets else 0
            end = offsets[slot] + param.numel()
            if alone or end >= (self.bucket_size or math.inf):
                yield close(end)
        if offsets:
            yield close(end)


def _converted(buffer: Any, params: dict[int, torch.Tensor], world: int) -> Iterator[CoreBucket]:
    members: list[dict[int, int]] = [{} for _ in buffer.bucket_indices]
    for slot, param in reversed(params.items()):
        start, _, index = buffer.param_index_map[param]
        members[index][slot] = start - buffer.bucket_indices[index][0]
    sizes = zip(buffer.bucket_indices, buffer.per_bucket_numel_unpadded, strict=True)
    for offsets, ((start, end), unpadded) in zip(members, sizes, strict=True):
        if (end - start) % world:
            raise ValueError(f"gradbuf: full_param_layout was not made for {world} ranks.")
        yield CoreBucket(0, end - start, tuple(offsets), tuple(offsets.values()), unpadded)
