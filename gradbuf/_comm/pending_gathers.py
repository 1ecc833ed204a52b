"""Makes whatever reads a weight wait for the gather that is still filling it.

Two guards are in place until then. The parameter has a class that intercepts every torch operation
and attribute. Its module intercepts the call, for what bypasses that: extensions and compiled code.

On a GPU a wait orders one stream only, and any stream that has forked since the step may read next.
So the guards stay until the host knows that the gather is over, or until the next step. They are
lifted for the length of an operation, or of a compiled module's call, that has waited.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gradbuf import _C, _devices, _torch
from gradbuf._torch import COMPILED_CALL, tree_leaves

_Tensor: Any = torch.Tensor
# What zero_grad() and the search for a model's device touch.
_HARMLESS = {
    _Tensor.grad.__set__,
    *(getattr(_Tensor, name).__get__ for name in ("grad", "requires_grad", "device", "dtype")),
}

_lock = threading.RLock()
# By the id of each parameter that is guarded, or whose guard is lifted.
_gathers: dict[int, tuple[PendingGathers, Gather]] = {}


@dataclass(eq=False)
class Gather:
    params: Sequence[nn.Parameter]
    handle: _C.Transfer
    over: torch.Event | None = None
    """Recorded by the first stream that waited."""
    waited: set[torch.Stream] = field(default_factory=set)


def await_weights(values: Iterable[object]) -> None:
    """For the current stream."""
    for pending, gather in {found for v in values if (found := _gathers.get(id(v)))}:
        pending.await_here(gather)


def finish_gathers(sequencer: _C.Sequencer | None = None) -> None:
    """Those of one sequencer, or all."""
    for pending in dict.fromkeys(pending for pending, _ in list(_gathers.values())):
        if sequencer in (None, pending.sequencer):
            pending.await_all()


# A child has none of the threads that would finish a gather.
os.register_at_fork(before=finish_gathers)


def _unguard(param: Any) -> None:
    param.__class__ = getattr(type(param), "_unguarded", type(param))


def _guard(param: Any, gather: Gather) -> None:
    base: type = getattr(type(param), "_unguarded", type(param))
    param.__class__ = _awaited(base) if gather.waited else _guarded(base)


@_torch.disable_dynamo
def _lift(values: Iterable[object]) -> list[object]:
    """Waits, and returns the parameters whose guards it took off, for _put_back()."""
    guarded = [value for value in values if id(value) in _gathers]
    lifted = [param for param in guarded if hasattr(type(param), "_unguarded")]
    await_weights(guarded)
    for param in lifted:
        _unguard(param)
    return lifted


@_torch.disable_dynamo
def _put_back(lifted: Iterable[object]) -> None:
    with _lock:
        for param in lifted:
            if found := _gathers.get(id(param)):
                _guard(param, found[1])


@contextlib.contextmanager
def _readable(values: Iterable[object]) -> Iterator[bool]:
    """Yields whether any of them was guarded."""
    lifted = _lift(values)
    try:
        yield bool(lifted)
    finally:
        _put_back(lifted)


@functools.cache
def _guarded(base: type) -> type:
    class Guarded(base):  # type: ignore[misc]
        _unguarded = base

        @classmethod
        @_torch.disable_dynamo
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func not in _HARMLESS:
                with _readable(tree_leaves((args, kwargs))) as found:
                    if found:
                        return func(*args, **(kwargs or {}))
                # The parameter is in a container that we cannot see into.
                for pending, gather in set(_gathers.values()):
                    pending.await_here(gather)
            with _torch.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            with _readable([self]):
                return copy.deepcopy(self, memo)

        def __reduce_ex__(self, protocol: Any) -> Any:
            with _readable([self]):
                return self.__reduce_ex__(protocol)

    return Guarded


@functools.cache
def _awaited(base: type) -> type:
    """Once a stream has waited, a layer may hand its weights to a compiled function."""
    guarded: Any = _guarded(base)
    intercept = guarded.__torch_function__

    class Awaited(guarded):  # type: ignore[misc]
        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if not torch.compiler.is_compiling():
                return intercept(func, types, args, kwargs)
            with _torch.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    return Awaited


class _CallGuard:
    def __init__(self, module: nn.Module, params: Iterable[object]) -> None:
        self._opaque = _is_opaque(module)
        self._module = module
        self._params = list(params)
        self._replaced = vars(module).get(COMPILED_CALL)
        vars(module)[COMPILED_CALL] = self

    def remove(self) -> None:
        if vars(self._module).get(COMPILED_CALL) is self:
            del vars(self._module)[COMPILED_CALL]
            if self._replaced is not None:
                vars(self._module)[COMPILED_CALL] = self._replaced

    @_torch.passed_over
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lifted = self._wait()
        try:
            return (self._replaced or _torch.plain_call_of(self._module))(*args, **kwargs)
        finally:
            _put_back(lifted)
            self._remove_if_idle()

    @_torch.disable_dynamo
    def _wait(self) -> list[object]:
        lifted = _lift(self._params)
        if self._opaque:
            return lifted
        # The module's own code may change to another stream.
        _put_back(lifted)
        return []

    @_torch.disable_dynamo
    def _remove_if_idle(self) -> None:
        if not any(id(param) in _gathers for param in self._params):
            self.remove()

    def __reduce__(self) -> Any:
        # The wrapper that torch.compile() returns copies all its attributes.
        return type(None), ()


def _is_opaque(module: nn.Module) -> bool:
    """Whether its children are run without a call of theirs that Python sees."""
    return "_orig_mod" in module._modules or vars(module).get(COMPILED_CALL) is not None


class PendingGathers:
    def __init__(self, sequencer: _C.Sequencer, device: torch.device) -> None:
        self.sequencer = sequencer
        self._device = device
        self._stream: torch.Stream | None = None
        self._pending: list[Gather] = []
        self._guards: list[_CallGuard] = []
        # The other ranks still need this one's shards when it reaches the end of its program.
        # Registered now, so that it runs before the CommContext's earlier handler shuts it down.
        weakref.finalize(self, _await_pending, self._pending)

    def expect(
        self, gathers: Sequence[Gather], unguarded: Sequence[Gather], module: nn.Module | None
    ) -> None:
        self._stream = _devices.current_stream(self._device)
        self._pending += gathers
        for gather in unguarded:
            self._finish(gather)
        for gather in self._pending:
            for param in gather.params:
                _gathers[id(param)] = self, gather
                _guard(param, gather)
        if self._pending and module is not None:
            self._guard_calls(module, set())

    def _guard_calls(self, module: nn.Module, seen: set[int]) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        opaque = _is_opaque(module)
        params = list(module.parameters() if opaque else module._parameters.values())
        if any(id(param) in _gathers for param in params):
            self._guards.append(_CallGuard(module, params))
        for child in () if opaque else module.children():
            self._guard_calls(child, seen)

    def await_here(self, gather: Gather) -> None:
        """Orders the current stream after the gather. Ends its guards if it is known to be over."""
        with _lock:
            if gather not in self._pending:
                return
            if not gather.waited:
                self.sequencer.wait(gather.handle)
                gather.over = _devices.event_now(self._device)
            reader = _devices.current_stream(self._device)
            if reader is None or gather.over is None:
                return self._end_guards(gather)
            # A capture allows no query, and its stream has forked after the warm-up's wait.
            if _devices.is_capturing(self._device):
                return
            if gather.over.query():
                return self._end_guards(gather)
            if gather.waited and reader not in gather.waited:
                reader.wait_event(gather.over)
            gather.waited.add(reader)

    def _finish(self, gather: Gather) -> None:
        with _lock:
            self.await_here(gather)
            # Later readers are not guarded, so the step's stream waits too, whoever asks.
            if gather.over and self._stream and self._stream not in gather.waited:
                self._stream.wait_event(gather.over)
            self._end_guards(gather)

    def _end_guards(self, gather: Gather) -> None:
        # A signal handler that reads a weight may come in between any two of these lines.
        for param in gather.params:
            _unguard(param)
            _gathers.pop(id(param), None)
        self._pending[:] = [other for other in self._pending if other is not gather]

    def await_all(self) -> None:
        for gather in list(self._pending):
            self._finish(gather)
        # Last first: two wrappers' guards may lie on one module.
        while self._guards:
            self._guards.pop().remove()


def _await_pending(pending: list[Gather]) -> None:
    await_weights(param for gather in list(pending) for param in gather.params)
