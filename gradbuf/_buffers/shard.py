"""The part of a parameter that one rank owns: a range of its elements in memory order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from gradbuf._buffers.region import Region

_Box = tuple[tuple[int, ...], tuple[int, ...]]


def _boxes(sizes: Sequence[int], start: int, stop: int) -> Iterator[_Box]:
    """Covers a range of a row-major tensor with (corner, extent) pairs, in order."""
    if start >= stop:
        return
    if not sizes:
        yield (), ()
        return
    inner = math.prod(sizes[1:])
    while start < stop:
        row, within = divmod(start, inner)
        if within == 0 and (rows := (stop - start) // inner):
            yield (row, *[0] * len(sizes[1:])), (rows, *sizes[1:])
            start += rows * inner
        else:
            end = min(inner, stop - row * inner)
            for corner, extent in _boxes(sizes[1:], within, end):
                yield (row, *corner), (1, *extent)
            start = row * inner + end


@dataclass(frozen=True)
class Shard:
    shape: tuple[int, ...]
    order: tuple[int, ...]
    """The dimensions from the outermost in memory to the innermost."""
    start: int
    stop: int

    @staticmethod
    def of(dense: torch.Tensor, start: int, stop: int) -> Shard:
        """Clamps the range to the tensor."""
        order = sorted(range(dense.dim()), key=lambda dim: -dense.stride()[dim])
        start, stop = (min(max(bound, 0), dense.numel()) for bound in (start, stop))
        return Shard(tuple(dense.shape), tuple(order), start, stop)

    @property
    def numel(self) -> int:
        return self.stop - self.start

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """Returns the elements flat: a view if `whole` is in this memory order, else a copy."""
        return whole.permute(self.order).reshape(-1)[self.start : self.stop]

    def _logical(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple(values[self.order.index(dim)] for dim in range(len(values)))

    def reshape(self, flat: torch.Tensor, extent: Sequence[int] | None = None) -> torch.Tensor:
        """Views elements in memory order as the whole parameter, or as a box of it."""
        sizes = [self.shape[dim] for dim in self.order] if extent is None else extent
        return flat.view(tuple(sizes)).permute(self._logical(range(len(sizes))))

    def boxes(self, flat: torch.Tensor) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
        """Splits the result of cut() into boxes of the parameter: each one's corner and values."""
        used = 0
        sizes = [self.shape[dim] for dim in self.order]
        for corner, extent in _boxes(sizes, self.start, self.stop):
            numel = math.prod(extent)
            yield self._logical(corner), self.reshape(flat[used : used + numel], extent)
            used += numel


@dataclass(frozen=True)
class LocalTensor:
    """What one rank holds of a tensor: all of it, or a flat shard."""

    tensor: torch.Tensor
    shard: Shard | None = None
    region: Region | None = None
    """If the above is of a DTensor's local shard."""

    @property
    def shape(self) -> torch.Size:
        """Of the whole."""
        if self.region is not None:
            return self.region.shape
        return self.tensor.shape if self.shard is None else torch.Size(self.shard.shape)

    def boxes(self) -> dict[torch.Size, torch.Tensor]:
        """Views of the values, by their corners in the whole."""
        if self.region is not None and 0 not in self.shape:
            local = LocalTensor(self.tensor, self.shard).boxes().items()
            return dict(part for corner, box in local for part in self.region.place(corner, box))
        if self.shard is None or 0 in self.shape:
            return {torch.Size([0] * len(self.shape)): self.tensor.reshape(self.shape)}
        return {torch.Size(corner): box for corner, box in self.shard.boxes(self.tensor)}
