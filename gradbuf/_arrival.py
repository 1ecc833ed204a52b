"""Makes whatever reads a weight wait for the gather that is still filling it.

Two guards are in place until then. The parameter has a class that intercepts every torch operation
and attribute. Its module intercepts the call, for what bypasses that: extensions and compiled code.
"""

from __future__ import annotations

import copy
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from gradbuf import _C

# Module.__call__ looks here first, outside any compiled region, and a module's pickle omits it.
_CALL = "_compiled_call_impl"
_Tensor: Any = torch.Tensor
# What zero_grad() and the search for a model's device touch.
_HARMLESS = {
    _Tensor.grad.__set__,
    *(getattr(_Tensor, name).__get__ for name in ("grad", "requires_grad", "device", "dtype")),
}

_lock = threading.RLock()
# By the id of each guarded parameter.
_waits: dict[int, Callable[[], None]] = {}


@dataclass(eq=False)
class Gather:
    params: Sequence[nn.Parameter]
    transfer: _C.Transfer


def await_weights(values: Iterable[object]) -> bool:
    waits = [wait for value in values if (wait := _waits.get(id(value)))]
    for wait in waits:
        wait()
    return bool(waits)


def _await_all() -> None:
    for wait in list(_waits.values()):
        wait()


# A child has none of the threads that would finish a gather.
os.register_at_fork(before=_await_all)


@functools.cache
def _guarded(base: type) -> type:
    class Arriving(base):  # type: ignore[misc]
        _unguarded = base

        @classmethod
        @torch._disable_dynamo
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func not in _HARMLESS:
                if await_weights(tree_leaves((args, kwargs))):
                    return func(*args, **(kwargs or {}))
                # The parameter is in a container that we cannot see into.
                _await_all()
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            await_weights([self])
            return copy.deepcopy(self, memo)

        def __reduce_ex__(self, protocol: Any) -> Any:
            await_weights([self])
            return self.__reduce_ex__(protocol)

    return Arriving


class _CallGuard:
    def __init__(self, module: nn.Module, params: Iterable[object]) -> None:
        self._module = module
        self._params = list(params)
        self._replaced = vars(module).get(_CALL)
        vars(module)[_CALL] = self

    def remove(self) -> None:
        if vars(self._module).get(_CALL) is self:
            del vars(self._module)[_CALL]
            if self._replaced is not None:
                vars(self._module)[_CALL] = self._replaced

    @torch._disable_dynamo(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._wait()
        return (self._replaced or self._module._call_impl)(*args, **kwargs)

    @torch._disable_dynamo
    def _wait(self) -> None:
        await_weights(self._params)
        self.remove()

    def __reduce__(self) -> Any:
        # The wrapper that torch.compile() returns copies all its attributes.
        return type(None), ()


def _is_opaque(module: nn.Module) -> bool:
    """Whether its children are run without a call of theirs that Python sees."""
    return "_orig_mod" in module._modules or vars(module).get(_CALL) is not None


class Arrivals:
    def __init__(self, sequencer: _C.Sequencer, device: torch.device) -> None:
        self._sequencer = sequencer
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self._pending: list[Gather] = []
        self._guards: list[_CallGuard] = []
        # The other ranks still need this one's shards when it reaches the end of its program.
        # Registered now, so that it runs before the channel's own, earlier, handler shuts it down.
        weakref.finalize(self, _await_pending, self._pending)

    def expect(
        self, gathers: Sequence[Gather], unguarded: Sequence[Gather], module: nn.Module | None
    ) -> None:
        if self._device.type == "cuda":
            self._stream = torch.cuda.current_stream(self._device)
        self._pending += gathers
        for gather in unguarded:
            self._await(gather)
        for gather in self._pending:
            wait = functools.partial(self._await, gather)
            for param in gather.params:
                _waits[id(param)] = wait
                param.__class__ = _guarded(type(param))
        if self._pending and module is not None:
            self._guard_calls(module, set())

    def _guard_calls(self, module: nn.Module, seen: set[int]) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        opaque = _is_opaque(module)
        params = list(module.parameters() if opaque else module._parameters.values())
        if any(id(param) in _waits for param in params):
            self._guards.append(_CallGuard(module, params))
        for child in () if opaque else module.children():
            self._guard_calls(child, seen)

    def _await(self, gather: Gather) -> None:
        with _lock:
            if gather not in self._pending:
                return
            self._sequencer.wait(gather.transfer)
            if self._stream is not None:
                # Later readers are not guarded, so the step's stream waits too, whoever asks.
                reader = torch.cuda.current_stream(self._device)
                if reader != self._stream:
                    self._stream.wait_stream(reader)
            # A signal handler that reads a weight may come in between any two of these lines.
            for param in gather.params:
                param.__class__ = getattr(type(param), "_unguarded", type(param))
                _waits.pop(id(param), None)
            self._pending[:] = [other for other in self._pending if other is not gather]

    def await_all(self) -> None:
        for gather in list(self._pending):
            self._await(gather)
        # Last first: two wrappers' guards may lie on one module.
        while self._guards:
            self._guards.pop().remove()


def _await_pending(pending: list[Gather]) -> None:
    await_weights([param for gather in pending for param in gather.params])
