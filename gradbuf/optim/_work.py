"""What a step updates. It is kept for as long as the same parameters have gradients."""

from __future__ import annotations

import array
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from gradbuf import _C
from gradbuf._engine import Engine
from gradbuf.optim._state import LocalParam


class Item(NamedTuple):
    local: LocalParam
    group: int
    position: int
    """Among all of the optimizer's parameters."""


class _Run:
    """Neighbours in a Work that have the same engine."""

    def __init__(self, engine: Engine, local_params: Sequence[LocalParam]) -> None:
        self._engine = engine
        self._slots = [local.slot for local in local_params]
        self._plain = [local.plain for local in local_params]

    def grads(self) -> Iterable[torch.Tensor]:
        return map(self._engine.buffer.owned.__getitem__, self._slots)

    def weights(self) -> Iterable[torch.Tensor]:
        sharded = self._engine.weights
        return self._plain if sharded is None else map(sharded.owned.__getitem__, self._slots)


class Work:
    """A model may have many thousands of tensors, so each list is made once."""

    def __init__(self, items: Sequence[Item] = ()) -> None:
        self.items = items
        self.local_params = [item.local for item in items]
        self.params = [local.param for local in self.local_params]
        self.norm_weights = [local.norm_weight for local in self.local_params]
        self.positions = [item.position for item in items]
        runs = itertools.groupby(self.local_params, operator.attrgetter("engine"))
        self._runs = [_Run(engine, list(run)) for engine, run in runs]
        self._part: tuple[bytes, Work] | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def grads(self) -> list[torch.Tensor]:
        """Not kept, since the buffer may be released."""
        return list(itertools.chain.from_iterable(run.grads() for run in self._runs))

    def weights(self) -> list[torch.Tensor]:
        """The parts that grads() belong to."""
        return list(itertools.chain.from_iterable(run.weights() for run in self._runs))

    @functools.cached_property
    def keys(self) -> bytes:
        """Each item's group and position, in int64."""
        return array.array("q", [number for item in self.items for number in item[1:]]).tobytes()

    def with_gradients(self, or_trainable: bool) -> Work:
        flags = _C.have_grads(self.params, or_trainable)
        if self._part is None or self._part[0] != flags:
            self._part = flags, Work(list(itertools.compress(self.items, flags)))
        return self._part[1]
