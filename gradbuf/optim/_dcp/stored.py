"""What a checkpoint's metadata says of the stored state, and where its pieces lie in the whole."""

import bisect
import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from gradbuf._buffers import LocalTensor, Region, Shard


class StoredKeys:
    def __init__(self, metadata: Metadata) -> None:
        self._stored = metadata.state_dict_metadata
        self._paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        self._sorted = sorted(self._stored)

    def under(self, prefix: str) -> dict[str, Any]:
        """Each one's metadata, by the rest of its key. The prefix ends with a dot."""
        start, stop = (bisect.bisect_left(self._sorted, prefix[:-1] + end) for end in "./")
        return {key[len(prefix) :]: self._stored[key] for key in self._sorted[start:stop]}

    def path(self, prefix: str, rest: str) -> Sequence[str | int]:
        """The keys and list indices that `rest` was joined from."""
        path = self._paths.get(prefix + rest, ())
        tails = (path[start:] for start in reversed(range(len(path))))
        return next((tail for tail in tails if ".".join(map(str, tail)) == rest), rest.split("."))


class Piece(NamedTuple):
    """A tensor as it was written: a box of the whole, or a flat slice of a local shard."""

    address: MetadataIndex
    size: torch.Size
    dtype: torch.dtype
    shard: Shard | None = None
    region: Region | None = None

    def boxes(self, values: torch.Tensor) -> dict[torch.Size, torch.Tensor]:
        if self.shard is None:
            assert self.address.offset is not None
            return {self.address.offset: values}
        return LocalTensor(values, self.shard, self.region).boxes()

    def may_touch(self, wanted: LocalTensor) -> bool:
        """A quick test, since each of many ranks has stored a slice."""
        ours, theirs = wanted.shard, self.shard
        if ours and theirs and (ours.order, wanted.region) == (theirs.order, self.region):
            return max(ours.start, theirs.start) < min(ours.stop, theirs.stop)
        return self.size.numel() > 0


def boxes_of(key: str, stored: Any, shape: torch.Size) -> list[Piece]:
    if stored.size != shape:
        raise ValueError(
            f"gradbuf: the checkpoint's '{key}' has shape {tuple(stored.size)}, and its parameter "
            f"has {tuple(shape)}."
        )
    dtype = stored.properties.dtype
    return [Piece(MetadataIndex(key, c.offsets), c.sizes, dtype) for c in stored.chunks]


def _tiling(spans: list[tuple[int, int]], numel: int) -> set[tuple[int, int]] | None:
    """Spans that have each element once. Tensor ranks may cut a replica at different places."""
    # For each end that a chain of spans from 0 reaches: where the last of those starts.
    starts = {0: 0}
    for start, stop in sorted(spans):
        if start < stop:
            if stop > numel:
                return None
            if start in starts:
                starts.setdefault(stop, start)
    if numel not in starts:
        return None
    chain, stop = set(), numel
    while stop:
        chain.add((starts[stop], stop))
        stop = starts[stop]
    return chain


def slices_of(
    prefix: str, stored: Iterable[tuple[re.Match[str], Any]], shape: torch.Size
) -> list[Piece]:
    """Takes the SHARD_KEY matches of one entry, each with its metadata."""
    by_part = collections.defaultdict(list)
    for match, metadata in stored:
        by_part[match[1]].append((int(match[2]), int(match[3]), match, metadata))
    pieces = []
    for name, slices in by_part.items():
        part = name.partition("#")[2]
        region = Region.of_part(shape, part) if part else None
        local = shape if region is None else region.local_shape
        tiling = _tiling([(start, stop) for start, stop, *_ in slices], local.numel())
        for start, stop, match, metadata in slices:
            order = tuple(int(dim) for dim in match[4].split(",") if dim)
            if tiling is None or len(order) != len(shape):
                raise ValueError(
                    f"gradbuf: the checkpoint's slices of '{prefix}{name}' do not make up a tensor "
                    f"of shape {tuple(local)}. Either the parameter had another shape, or not all "
                    "ranks saved their state there."
                )
            if (start, stop) not in tiling:
                continue
            index, shard = MetadataIndex(prefix + match[0], [0]), (tuple(local), order, start, stop)
            dtype = metadata.properties.dtype
            pieces.append(Piece(index, metadata.size, dtype, Shard(*shard), region))
    return pieces


def overlaps(
    ours: dict[torch.Size, torch.Tensor], theirs: dict[torch.Size, torch.Tensor]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views of the same elements in two sets of boxes, which are keyed by their corners."""
    for our_corner, our_box in ours.items():
        for their_corner, their_box in theirs.items():
            sides = zip(our_corner, our_box.shape, their_corner, their_box.shape, strict=True)
            spans = [(max(a, b), min(a + m, b + n)) for a, m, b, n in sides]
            if all(start < stop for start, stop in spans):
                yield _within(our_box, our_corner, spans), _within(their_box, their_corner, spans)


def _within(box: torch.Tensor, corner: torch.Size, spans: list[tuple[int, int]]) -> torch.Tensor:
    pairs = zip(corner, spans, strict=True)
    return box[tuple(slice(start - at, stop - at) for at, (start, stop) in pairs)]
