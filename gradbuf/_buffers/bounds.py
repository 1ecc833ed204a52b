"""Where buckets are cut into the ranks' shards, if some slots must each lie whole on one rank."""

import bisect
import itertools
from collections.abc import Mapping, Sequence

from gradbuf._buffers.layout import SLOT_ALIGNMENT, BucketLayout, round_up

# Rank r owns the elements from bounds[r] to bounds[r + 1].
Bounds = tuple[int, ...]
_Span = tuple[int, int]


def even_bounds(numel: int, world: int) -> Bounds:
    return tuple(numel // world * rank for rank in range(world + 1))


def rank_at(bounds: Bounds, offset: int) -> int:
    return bisect.bisect_right(bounds, offset, hi=len(bounds) - 1) - 1


def cut_buckets(
    segments: Sequence[Sequence[BucketLayout]], whole: Mapping[int, int], world: int
) -> list[Bounds]:
    """`whole` has the size of each slot that may not be cut. A bucket without any is cut evenly.

    A bucket often holds a single matrix, so the ranks are balanced across buckets: those with the
    largest tensors go first, each to the ranks that have least. A later segment never changes the
    bounds of an earlier one.
    """
    loads = [0] * world
    result: list[Bounds] = []
    for buckets in segments:
        bounds = [even_bounds(bucket.numel, world) for bucket in buckets]
        spans = [_whole_spans(bucket, whole) for bucket in buckets]
        largest = {i: max(b - a for a, b in own) for i, own in enumerate(spans) if own}
        for index in sorted(largest, key=lambda i: -largest[i]):
            bounds[index] = _balanced(buckets[index].numel, spans[index], loads)
            for rank, (start, stop) in enumerate(itertools.pairwise(bounds[index])):
                loads[rank] += stop - start
        result += bounds
    return result


def _whole_spans(bucket: BucketLayout, whole: Mapping[int, int]) -> list[_Span]:
    placed = zip(bucket.slots, bucket.offsets, strict=True)
    return [(at, at + round_up(whole[s], SLOT_ALIGNMENT)) for s, at in placed if whole.get(s)]


def _balanced(numel: int, spans: Sequence[_Span], loads: Sequence[int]) -> Bounds:
    """The bounds under which the busiest rank that gets anything has least."""
    levels = range(min(loads), min(loads) + numel + 1, SLOT_ALIGNMENT)
    lowest = bisect.bisect_left(levels, numel, key=lambda at: _filled(at, numel, spans, loads)[-1])
    ends = _filled(levels[lowest], numel, spans, loads)
    return (*ends, *[numel] * (len(loads) + 1 - len(ends)))


def _filled(level: int, numel: int, spans: Sequence[_Span], loads: Sequence[int]) -> list[int]:
    """Each rank in turn takes what it can without passing `level`, until nothing is left."""
    ends = [0]
    for load in loads:
        end = min(numel, ends[-1] + max(level - load, 0))
        before = bisect.bisect_left(spans, (end, 0))
        if before and end < spans[before - 1][1]:
            end = spans[before - 1][0]
        ends.append(end)
        if end == numel:
            break
    return ends
