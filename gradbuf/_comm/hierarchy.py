"""Splits an exchange among all ranks into levels of a few, so that it grows as their logarithm."""

# A level of n costs each rank n - 1 messages, and one more level costs a round trip.
MOST_PARTNERS = 8


def _sizes(world: int) -> list[int]:
    """Factors of `world`. A prime above the limit is a level of its own."""
    if world <= MOST_PARTNERS:
        return [world]
    divisors = [size for size in range(2, world + 1) if world % size == 0]
    size = max((size for size in divisors if size <= MOST_PARTNERS), default=divisors[0])
    return [world] if size == world else [size, *_sizes(world // size)]


def partners(rank: int, world: int) -> list[range]:
    """For each level, the ranks that this one exchanges with, itself included. Neighbours first."""
    levels, stride = [], 1
    for size in _sizes(world):
        first = rank - rank // stride % size * stride
        levels.append(range(first, first + size * stride, stride))
        stride *= size
    return levels
