"""Intercepts the methods that an optimizer adds to torch's, such as schedule-free's eval()."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from gradbuf._torch import TorchDispatchMode, schema_of, storage_id, tree_leaves
from gradbuf.optim._state import is_opaque

Scope = Callable[[], contextlib.AbstractContextManager[None]]


def added_by(optimizer: Optimizer) -> list[str]:
    return [
        name
        for cls in type(optimizer).__mro__
        for name in vars(cls)
        if inspect.isfunction(inspect.getattr_static(type(optimizer), name))
        and not hasattr(Optimizer, name)
        and not name.startswith("_" if cls.__module__.startswith("torch.") else "__")
    ]


def call_within(scope: Scope, function: Callable[[], Any]) -> Any:
    with scope():
        result = function()
    if isinstance(result, contextlib.AbstractContextManager):
        return _Deferred(scope, result)
    return result


def call_all(methods: list[Callable[..., Any]], /, *args: Any, **kwargs: Any) -> list[Any]:
    return [method(*args, **kwargs) for method in methods]


class _Deferred(contextlib.ContextDecorator):
    """A context manager works when it is entered and left, not in the method that returns it."""

    def __init__(self, scope: Scope, manager: contextlib.AbstractContextManager[Any]) -> None:
        self._scope = scope
        self._manager = manager

    def __enter__(self) -> Any:
        with self._scope():
            return self._manager.__enter__()

    def __exit__(self, *error: Any) -> Any:
        with self._scope():
            return self._manager.__exit__(*error)


def storage_of(value: object) -> int | None:
    if not torch.is_tensor(value) or is_opaque(value) or value.layout != torch.strided:
        return None
    return storage_id(value)


class Writes(TorchDispatchMode):
    """Notes which storages are written, which version counters would miss under `.data`.

    It sees operations, not values, so ranks that run the same code on other shards agree.
    """

    def __init__(self) -> None:
        super().__init__()
        self._written: set[int | None] = set()

    def touched(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self._written

    def __torch_dispatch__(
        self, func: Any, types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(schema_of(func).arguments):
            if argument.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                self._written.update(filter(None, map(storage_of, tree_leaves(value))))
        return func(*args, **kwargs)
