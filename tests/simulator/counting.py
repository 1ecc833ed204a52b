"""Counts what a piece of code asks of the simulated device."""

from collections.abc import Callable
from typing import NamedTuple

from simulator import build


class Counts(NamedTuple):
    operations: int
    """Kernels, copies and collectives."""
    host_waits: int


def count(work: Callable[[], object]) -> Counts:
    before = build.load().counts()
    work()
    return Counts(*(now - then for now, then in zip(build.load().counts(), before, strict=True)))
