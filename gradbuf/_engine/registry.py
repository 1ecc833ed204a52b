"""This process's live engines, the engine behind each parameter, and gradbuf's optimizers."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

import torch
from torch.optim import Optimizer

if TYPE_CHECKING:
    from gradbuf._engine.engine import Engine

_engines: list[Engine] = []
# By the id of each parameter that has a main_grad.
_owners: dict[int, Engine] = {}
# Rises whenever owner_of() may have another answer, or a parameter's main_grad changes its form.
version = 0
# gradbuf's optimizers, in the order in which they were built.
optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


def note_change() -> None:
    global version
    version += 1


def add(engine: Engine) -> None:
    _engines.append(engine)


def claim(engine: Engine, params: Iterable[torch.Tensor]) -> None:
    _owners.update((id(param), engine) for param in params)
    note_change()


def remove(engine: Engine) -> None:
    _engines.remove(engine)
    for entry in engine.buffer.allocated:
        _owners.pop(id(entry.outer), None)
    note_change()


def live() -> list[Engine]:
    return list(_engines)


def main_grad_owner(param: torch.Tensor) -> Engine | None:
    return _owners.get(id(param))


def owner_of(param: torch.Tensor) -> Engine | None:
    """As main_grad_owner() or, if the parameter has always been frozen, its newest engine."""
    holders = (engine for engine in reversed(_engines) if id(param) in engine.slots)
    return _owners.get(id(param)) or next(holders, None)


class OptimizerBinding(Protocol):
    """What the layers below gradbuf.optim may ask about one of its optimizers."""

    def will_shard(self) -> bool: ...
    def serves(self, engine: Engine) -> bool: ...


def binding_of(optimizer: Optimizer) -> OptimizerBinding | None:
    """None for an optimizer that is not gradbuf's."""
    return getattr(optimizer, "_binding", None)


def params_of(optimizer: Optimizer) -> list[torch.Tensor]:
    params: list[torch.Tensor] = []
    for group in optimizer.param_groups:
        params += group["params"]
    return params
