"""What a step updates. It is kept for as long as the same parameters have gradients."""

from __future__ import annotations

import array
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from gradbuf import _C
from gradbuf.optim._state import LocalParam


class Item(NamedTuple):
    local: LocalParam
    group: int
    position: int
    """Among all of the optimizer's parameters."""


class Work:
    """A model may have many thousands of tensors, so each list is made once."""

    def __init__(self, items: Sequence[Item] = ()) -> None:
        self.items = items
        self.local_params = [item.local for item in items]
        self.params = [local.param for local in self.local_params]
        self._plain = [local.plain for local in self.local_params]
        self.norm_weights = [local.norm_weight for local in self.local_params]
        self.positions = [item.position for item in items]
        self._slots = [(local.engine.buffer, local.slot) for local in self.local_params]
        self._engines = {local.engine for local in self.local_params}
        self._part: tuple[bytes, Work] | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def grads(self) -> list[torch.Tensor]:
        """Not kept, since the buffer may be released."""
        return [buffer.owned[slot] for buffer, slot in self._slots]

    def weights(self) -> list[torch.Tensor]:
        if all(engine.weights is None for engine in self._engines):
            return list(self._plain)
        return [local.weight for local in self.local_params]

    @functools.cached_property
    def keys(self) -> bytes:
        """Each item's group and position, in int64."""
        return array.array("q", [number for item in self.items for number in item[1:]]).tobytes()

    def with_gradients(self, or_trainable: bool) -> Work:
        flags = _C.have_grads(self.params, or_trainable)
        if self._part is None or self._part[0] != flags:
            self._part = flags, Work(list(itertools.compress(self.items, flags)))
        return self._part[1]
