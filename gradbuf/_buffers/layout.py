"""Where each parameter's gradient lies in the buffer: arithmetic on sizes, in fp32 elements."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

# Slots start on 256-byte boundaries, so the kernels' 128-bit paths apply.
SLOT_ALIGNMENT = 64
# Each rank's equal shard of a bucket is a multiple of this, so a bucket can be reduce-scattered.
SHARD_ALIGNMENT = 128

_NUMEL_PER_MIB = 2**20 // 4
_DEFAULT_CAP_MB = 25
_SMALLEST_TAPERED_CAP = 1 * _NUMEL_PER_MIB
# For each rank, a ring's latency grows by about the time that 1 MiB takes to send. These three were
# chosen with the model in benchmarks/cluster.py.
_SMALLEST_CAP_PER_RANK = 3 * _NUMEL_PER_MIB // 2
_CAP_PER_RANK = 10 * _NUMEL_PER_MIB
_LARGEST_COPIED_CAP = 1024 * _NUMEL_PER_MIB
_LARGEST_STAGED_CAP = 128 * _NUMEL_PER_MIB
# On a device, a bucket may be this many times all that follow it.
_DEVICE_TAPER = 3
# A bucket that fills less of its cap joins the next.
_LEAST_FILL = 1 / 8

# fp32 cannot hold these, so their gradients are summed in their own dtype.
WIDE_DTYPES = (torch.float64, torch.complex64, torch.complex128)


def sum_dtype(param: torch.Tensor) -> torch.dtype:
    return param.dtype if param.dtype in WIDE_DTYPES else torch.float32


def _numels(params: Mapping[int, torch.Tensor]) -> dict[int, int]:
    """A wide element takes the room of several in fp32."""
    return {slot: p.numel() * sum_dtype(p).itemsize // 4 for slot, p in params.items()}


class Layout(Protocol):
    def describe(self) -> str:
        """The options behind it, which all ranks must share."""

    def plan(self, params: Mapping[int, torch.Tensor], world: int) -> list[BucketLayout]:
        """Lays out one segment. `params` is by slot, in registration order."""


@dataclass(frozen=True)
class BucketCaps:
    """`sizes` apply from the start of backward and the last repeats, unless `taper` is set.

    Sharded optimizers' stored state depends on these layouts, so they must not change.
    """

    sizes: tuple[int, ...]
    taper: bool

    @staticmethod
    def from_mb(cap_mb: float | None, cap_mb_list: Sequence[float] | None) -> BucketCaps:
        if cap_mb is not None:
            _to_numel("bucket_cap_mb", cap_mb)
        if cap_mb_list:
            sizes = tuple(_to_numel("bucket_cap_mb_list", mb) for mb in cap_mb_list)
            return BucketCaps(sizes, False)
        return BucketCaps((_to_numel("bucket_cap_mb", cap_mb or _DEFAULT_CAP_MB),), True)

    def describe(self) -> str:
        caps = ", ".join(f"{numel / _NUMEL_PER_MIB:.9g}" for numel in self.sizes)
        return f"bucket_cap_mb={caps}" if self.taper else f"bucket_cap_mb_list=[{caps}]"

    def cap(self, world: int) -> int:
        return max(self.sizes)

    def plan(self, params: Mapping[int, torch.Tensor], world: int) -> list[BucketLayout]:
        return plan(_numels(params), self, world)


@dataclass(frozen=True)
class DefaultLayout:
    """Tapered buckets, none of which is nearly empty."""

    on_device: bool = False
    """Whether a device's library, such as NCCL, reduces them."""
    copied: bool = False
    """Whether a bucket in flight takes its size again in temporary memory."""
    staged: bool = False
    """Whether a few buckets are all the memory that unreduced gradients have."""

    def describe(self) -> str:
        return "bucket_cap_mb=None"

    def cap(self, world: int) -> int:
        cap = max(_DEFAULT_CAP_MB * _NUMEL_PER_MIB, _CAP_PER_RANK * world * self.on_device)
        if self.staged:
            return min(cap, _LARGEST_STAGED_CAP)
        return min(cap, _LARGEST_COPIED_CAP) if self.copied else cap

    def plan(self, params: Mapping[int, torch.Tensor], world: int) -> list[BucketLayout]:
        numels = _numels(params)
        cap, total = self.cap(world), pack(numels)[1]
        if self.on_device:
            # However many the ranks, a model that is not small has buckets to overlap.
            third = max(_DEFAULT_CAP_MB * _NUMEL_PER_MIB, total // 3)
            smallest = min(_SMALLEST_CAP_PER_RANK * world, third)
            first = next(iter(numels.values()), 0)
            cap_after = functools.partial(_tapered_on_device, cap, smallest, first)
        else:
            cap_after = functools.partial(_tapered, cap, total)
        groups = _join_small(_group(numels, numels, cap_after), numels, cap_after)
        return _lay_out([group[::-1] for group in groups][::-1], numels, world)


def _to_numel(argument: str, mb: object) -> int:
    if not isinstance(mb, numbers.Real) or not 0 < float(mb) < math.inf:
        raise ValueError(f"gradbuf: {argument} must be a positive number of MiB, not {mb!r}.")
    return math.ceil(float(mb) * _NUMEL_PER_MIB)


@dataclass(frozen=True)
class BucketLayout:
    start: int
    numel: int
    slots: tuple[int, ...]
    offsets: tuple[int, ...]  # from `start`


def round_up(numel: int, multiple: int) -> int:
    return -(-numel // multiple) * multiple


def _tapered(cap: int, total: int, later: int) -> int:
    """The cap of the bucket that has `later` of `total` elements after it in backward.

    Only those can hide its all-reduce, so it is no larger than they are. And the link is idle until
    the first bucket is launched, so it is at most three times what comes before it.
    """
    return min(cap, max(_SMALLEST_TAPERED_CAP, min(later, (total - later) * 3 // 4)))


def _tapered_on_device(cap: int, smallest: int, first: int, later: int) -> int:
    """As _tapered(), where each further bucket costs a ring's latency and bytes cost little.

    `first` is the size of the first parameter. One that is too large for the last bucket is usually
    an embedding, whose backward takes no time and so hides nothing.
    """
    hiding = later - first if first > smallest else later
    return min(cap, max(smallest, _DEVICE_TAPER * hiding))


def _join_small(
    groups: Iterable[list[int]], numels: Mapping[int, int], cap_after: Callable[[int], int]
) -> list[list[int]]:
    """In registration order. A small group joins the one before, and so holds no large one back."""
    joined: list[list[int]] = []
    later = 0
    for group in groups:
        numel = pack({slot: numels[slot] for slot in group})[1]
        if joined and numel < _LEAST_FILL * cap_after(later):
            joined[-1] += group
        else:
            joined.append(group)
        later += numel
    return joined


def _group(
    slots: Iterable[int], numels: Mapping[int, int], cap_after: Callable[[int], int]
) -> list[list[int]]:
    groups: list[list[int]] = []
    room = grouped = 0
    for slot in slots:
        numel = round_up(numels[slot], SLOT_ALIGNMENT)
        if not groups or numel > max(room, 0):
            groups.append([])
            room = cap_after(grouped)
        groups[-1].append(slot)
        room -= numel
        grouped += numel
    return groups


def pack(numels: Mapping[int, int]) -> tuple[dict[int, int], int]:
    """Puts slots one after another. Returns their offsets and the end."""
    padded = (round_up(numel, SLOT_ALIGNMENT) for numel in numels.values())
    *offsets, end = itertools.accumulate(padded, initial=0)
    return dict(zip(numels, offsets, strict=True)), end


def plan(numels: Mapping[int, int], caps: BucketCaps, world: int) -> list[BucketLayout]:
    """Lays out slots, given by number in registration order, last first.

    A slot is never split, so one above the cap has a bucket to itself.
    """
    if caps.taper:
        tapered = functools.partial(_tapered, caps.sizes[0], pack(numels)[1])
        groups = [group[::-1] for group in _group(numels, numels, tapered)][::-1]
    else:
        sizes = itertools.chain(caps.sizes, itertools.repeat(caps.sizes[-1]))
        groups = _group(list(numels)[::-1], numels, lambda _: next(sizes))
    return _lay_out(groups, numels, world)


def _lay_out(
    groups: Iterable[list[int]], numels: Mapping[int, int], world: int
) -> list[BucketLayout]:
    buckets = []
    start = 0
    for group in groups:
        offsets, end = pack({slot: numels[slot] for slot in group})
        numel = round_up(end, SHARD_ALIGNMENT * world)
        buckets.append(BucketLayout(start, numel, tuple(group), tuple(offsets.values())))
        start += numel
    return buckets
