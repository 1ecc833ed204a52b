"""Makes a module's call wait for its weights, for extensions and compiled code that read them."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from gradbuf import _torch
from gradbuf._comm import weight_guards
from gradbuf._torch import COMPILED_CALL

_guarded_ids = weight_guards.gather_of.keys()
_values = operator.methodcaller("values")


class CallGuard:
    """A module has one at most. It waits for the gathers of all wrappers."""

    def __init__(self, module: nn.Module, params: Sequence[object], opaque: bool) -> None:
        # The module may refer to its wrapper, which must stay free to die.
        self._module = weakref.ref(module)
        self._params = params
        self._opaque = opaque
        self.ids = list(map(id, params))
        self.replaced: Any = None
        self.before_waiting: Callable[[], None] | None = None

    def install(self) -> None:
        if (module := self._module()) is not None:
            state = module.__dict__
            found = state.get(COMPILED_CALL)
            self.replaced = found.replaced if type(found) is CallGuard else found
            state[COMPILED_CALL] = self

    def remove_if_idle(self) -> None:
        """Removes whichever guard the module has now."""
        if (module := self._module()) is not None:
            state = module.__dict__
            found = state.get(COMPILED_CALL)
            if type(found) is CallGuard and _guarded_ids.isdisjoint(found.ids):
                if found.replaced is None:
                    state.pop(COMPILED_CALL, None)
                else:
                    state[COMPILED_CALL], found.replaced = found.replaced, None

    @_torch.passed_over_by_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.replaced or _torch.plain_call_of(self._module())
        if not self._opaque:
            # The guards stay on, since the module's own code may change to another stream.
            self._wait()
            return call(*args, **kwargs)
        lifted = self._lift()
        try:
            return call(*args, **kwargs)
        finally:
            _put_back(lifted)

    @_torch.hidden_from_dynamo
    def _wait(self) -> None:
        if self.before_waiting is not None:
            self.before_waiting()
        weight_guards.await_weights(self._params)
        weight_guards.put_back(weight_guards.guarded_among(self._params))

    @_torch.hidden_from_dynamo
    def _lift(self) -> list[Any]:
        if self.before_waiting is not None:
            self.before_waiting()
        lifted = weight_guards.guarded_among(self._params)
        weight_guards.await_weights(self._params)
        weight_guards.lift(lifted)
        return lifted

    def __reduce__(self) -> Any:
        # The wrapper that torch.compile() returns copies all its attributes.
        return type(None), ()


_put_back = _torch.hidden_from_dynamo(weight_guards.put_back)


def _params_of(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """Not by parameters(), which a subclass may override."""
    found = (param for module in modules for param in _torch.own_params_of(module).values())
    return list({id(param): param for param in found if param is not None}.values())


def _is_compiled(module: nn.Module) -> bool:
    found = module.__dict__.get(COMPILED_CALL)
    return (found.replaced if type(found) is CallGuard else found) is not None


def _structure(modules: Sequence[nn.Module]) -> object:
    """All that the guards are made from. torch has no hook that sees every change to it."""
    members = [*map(_torch.children_of, modules), *map(_torch.own_params_of, modules)]
    ids = list(map(id, itertools.chain.from_iterable(map(_values, members))))
    return ids, list(map(len, members)), list(map(_is_compiled, modules))


class CallGuards:
    """Those of one model. They are made again only when the model has changed."""

    def __init__(self) -> None:
        # A guard runs before its module's hooks. These run before it.
        self.before_waiting: weakref.WeakKeyDictionary[nn.Module, Callable[[], None]]
        self.before_waiting = weakref.WeakKeyDictionary()
        self._modules: list[weakref.ref[nn.Module]] = []
        self._structure: object = None
        self._by_param: dict[int, list[CallGuard]] = {}
        # By the id of the bucket's first parameter.
        self._by_bucket: dict[int, list[CallGuard]] = {}
        # The ids of the parameters that TorchScript reads, which no guard sees.
        self.scripted: set[int] = set()

    def follow(self, root: nn.Module | None) -> None:
        # While all of them live, no other module has one of their ids.
        modules = [module for ref in self._modules if (module := ref()) is not None]
        if modules and len(modules) == len(self._modules):
            if _structure(modules) == self._structure:
                return
        self._structure, self._by_param, self._by_bucket = None, {}, {}
        modules = [] if root is None else list(root.modules())
        if root is not None:
            self._make_guards(root, set())
        scripts = (module for module in modules if isinstance(module, torch.jit.ScriptModule))
        self.scripted = {id(p) for script in scripts for p in script.parameters(recurse=False)}
        self._modules = list(map(weakref.ref, modules))
        self._structure = _structure(modules)

    def _make_guards(self, module: nn.Module, seen: set[int]) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        # Its children are run without a call of theirs that Python sees.
        opaque = "_orig_mod" in _torch.children_of(module) or _is_compiled(module)
        guard = CallGuard(module, _params_of(module.modules() if opaque else [module]), opaque)
        guard.before_waiting = self.before_waiting.get(module) if self.before_waiting else None
        for param in guard.ids:
            self._by_param.setdefault(param, []).append(guard)
        for child in () if opaque else module.children():
            self._make_guards(child, seen)

    def of(self, bucket: Sequence[nn.Parameter]) -> list[CallGuard]:
        key = id(bucket[0])
        if key not in self._by_bucket:
            found = (guard for param in bucket for guard in self._by_param.get(id(param), ()))
            self._by_bucket[key] = list(dict.fromkeys(found))
        return self._by_bucket[key]
