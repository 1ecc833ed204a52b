"""Where a DTensor's local shard lies in the whole tensor."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gradbuf._torch import dtensors


class _Run(NamedTuple):
    """Neighbours along one dimension, in the shard and in the whole alike."""

    local: int
    whole: int
    length: int


def _runs(indices: torch.Tensor) -> tuple[_Run, ...]:
    if len(indices) == 0:
        return ()
    breaks = (indices.diff() != 1).nonzero().flatten().add(1).tolist()
    bounds = itertools.pairwise([0, *breaks, len(indices)])
    return tuple(_Run(start, int(indices[start]), stop - start) for start, stop in bounds)


def _within(runs: Sequence[_Run], start: int, length: int) -> Iterator[_Run]:
    """What the runs have of a range of the shard, with `local` counted from its start."""
    for run in runs:
        first, stop = max(run.local, start), min(run.local + run.length, start + length)
        if first < stop:
            yield _Run(first - start, run.whole + first - run.local, stop - first)


@dataclass(frozen=True)
class Region:
    shape: torch.Size
    """Of the whole."""
    runs: tuple[tuple[_Run, ...], ...]
    """By dimension. A strided shard has several, and an empty one none."""

    @staticmethod
    def of(name: str, tensor: torch.Tensor) -> Region | None:
        """None unless it is a DTensor that is split."""
        if dtensors.is_dtensor(tensor) and not dtensors.has_shards_or_copies(tensor):
            raise ValueError(
                f"gradbuf: {name} has the placements {dtensors.placements_of(tensor)}, and only "
                "Shard and Replicate say what a rank has of it."
            )
        if dtensors.parts_of(tensor) == 1:
            return None
        indices, found = dtensors.indices_of_shard(tensor), dtensors.local_of(tensor).shape
        if (wanted := tuple(map(len, indices))) != found:
            raise ValueError(
                f"gradbuf: the local shard of {name} has shape {tuple(found)}, and its placements "
                f"give this rank {wanted}."
            )
        return Region(tensor.shape, tuple(map(_runs, indices)))

    @staticmethod
    def of_part(shape: torch.Size, part: str) -> Region:
        """Of the rank for which dtensors.describe_part() gave this text."""
        return Region(shape, tuple(map(_runs, dtensors.indices_of_part(shape, part))))

    @property
    def local_shape(self) -> torch.Size:
        return torch.Size(sum(run.length for run in runs) for runs in self.runs)

    def place(
        self, corner: Sequence[int], box: torch.Tensor
    ) -> Iterator[tuple[torch.Size, torch.Tensor]]:
        """Splits a box of the shard into views, each with its corner in the whole."""
        for runs in itertools.product(*map(_within, self.runs, corner, box.shape)):
            part = box[tuple(slice(run.local, run.local + run.length) for run in runs)]
            yield torch.Size(run.whole for run in runs), part

    def _pairs(
        self, shard: torch.Tensor, whole: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Views of the same elements in each."""
        for corner, part in self.place([0] * whole.dim(), shard):
            spans = zip(corner, part.shape, strict=True)
            yield part, whole[tuple(slice(start, start + size) for start, size in spans)]

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """Returns a copy."""
        shard = whole.new_empty(self.local_shape)
        for ours, theirs in self._pairs(shard, whole):
            ours.copy_(theirs)
        return shard

    def among_zeros(self, shard: torch.Tensor) -> torch.Tensor:
        whole = shard.new_zeros(self.shape)
        for ours, theirs in self._pairs(shard, whole):
            theirs.copy_(ours)
        return whole
