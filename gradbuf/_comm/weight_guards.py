"""Gives a parameter a class that waits for its gather at every torch operation and attribute.

A guard is lifted for the length of an operation, or of a compiled module's call, that has waited.
"""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol

import torch

from gradbuf import _torch

_Tensor: Any = torch.Tensor
# What the search for a model's device and for its trainable parameters touches.
_HARMLESS = {getattr(_Tensor, name).__get__ for name in ("requires_grad", "device", "dtype")}
_CONTAINERS = (list, tuple, dict)


class Awaitable(Protocol):
    @property
    def waited(self) -> Collection[torch.Stream]: ...

    def await_here(self) -> None: ...


lock = threading.RLock()
# By the id of each parameter that is guarded, or whose guard is lifted.
gather_of: dict[int, Awaitable] = {}
# From each class that guards to the one that it stands in for.
_bases: dict[type, type] = {}


def guard(params: Sequence[Any], gather: Awaitable) -> None:
    gather_of.update(dict.fromkeys(map(id, params), gather))
    for param in params:
        param.__class__ = _guarded(param.__class__)


def unguard(params: Sequence[Any]) -> None:
    # A signal handler that reads a weight may come in between any two of these lines.
    for param in params:
        if base := _bases.get(type(param)):
            param.__class__ = base
        gather_of.pop(id(param), None)


def await_weights(values: Iterable[object]) -> None:
    """For the current stream."""
    last = None
    for value in values:
        gather = gather_of.get(id(value))
        if gather is not None and gather is not last:
            gather.await_here()
            last = gather


def guarded_among(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if type(value) in _bases:
            found.append(value)
        elif type(value) is not _Tensor and isinstance(value, _CONTAINERS):
            found += guarded_among(value.values() if isinstance(value, dict) else value)
    return found


def lift(params: Sequence[Any]) -> None:
    """Waits, and takes their guards off until put_back()."""
    await_weights(params)
    for param in params:
        if base := _bases.get(type(param)):
            param.__class__ = base


def put_back(params: Iterable[Any]) -> None:
    with lock:
        for param in params:
            if gather := gather_of.get(id(param)):
                param.__class__ = (_awaited if gather.waited else _guarded)(param.__class__)


def _with_lifted(params: Sequence[Any], call: Callable[[], Any]) -> Any:
    try:
        lift(params)
        return call()
    finally:
        put_back(params)


@_torch.hidden_from_dynamo
def _intercept(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func not in _HARMLESS:
        params = guarded_among((args, kwargs) if kwargs else args)
        if waiting := [param for param in params if id(param) in gather_of]:
            try:
                lift(waiting)
                return func(*args, **kwargs)
            finally:
                put_back(waiting)
        # The parameter is in a container that we cannot see into.
        for gather in dict.fromkeys(list(gather_of.values())):
            gather.await_here()
    with _torch.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _unguarded_attribute(real: Any) -> property:
    """Costs a fraction of the way through __torch_function__."""

    def read(param: torch.Tensor) -> Any:
        with _torch.DisableTorchFunctionSubclass():
            return real.__get__(param)

    def write(param: torch.Tensor, value: Any) -> None:
        with _torch.DisableTorchFunctionSubclass():
            real.__set__(param, value)

    def delete(param: torch.Tensor) -> None:
        with _torch.DisableTorchFunctionSubclass():
            real.__delete__(param)

    for function in (read, write, delete):
        _torch.skip_frames_of(function)
    return property(read, write, delete)


@functools.cache
def _guarded(base: Any) -> type:
    if base in _bases:
        return _guarded(_bases[base])

    class Guarded(base):  # type: ignore[misc]
        # zero_grad() follows the step, and must not wait.
        grad = _unguarded_attribute(base.grad)

        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return _intercept(func, args, kwargs or {})

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            return _with_lifted([self], lambda: copy.deepcopy(self, memo))

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _with_lifted([self], lambda: self.__reduce_ex__(protocol))

    _torch.skip_frames_of(Guarded.__torch_function__)
    _bases[Guarded] = base
    return Guarded


@functools.cache
def _awaited(base: Any) -> type:
    """Once a stream has waited, a layer may hand its weights to a compiled function."""
    if base in _bases:
        return _awaited(_bases[base])
    guarded: Any = _guarded(base)

    class Awaited(guarded):  # type: ignore[misc]
        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if not torch.compiler.is_compiling():
                return _intercept(func, args, kwargs or {})
            with _torch.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    _torch.skip_frames_of(Awaited.__torch_function__)
    _bases[Awaited] = base
    return Awaited
