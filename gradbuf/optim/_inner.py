"""How MixedPrecisionOptimizer runs an inner optimizer on masters in place of the parameters.

That includes the methods that it adds to torch's, such as schedule-free's eval(), and what must be
known of other packages' optimizers, which are never imported.
"""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from gradbuf._torch import TorchDispatchMode, dtensors, schema_of, storage_id, tree_leaves
from gradbuf.optim._state import State, is_opaque

Scope = Callable[[], contextlib.AbstractContextManager[None]]

# These treat each element by itself, so a shard gets the update that the whole would.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)


def added_methods(optimizer: Optimizer) -> list[str]:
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


@dataclass
class MasterProxy:
    """A master, as an inner optimizer sees it for the length of one call."""

    param: torch.Tensor
    tensor: torch.Tensor
    """Stands in the optimizer's group. It has no memory between calls."""
    master: torch.Tensor
    grad: torch.Tensor | None
    idle: bool = False
    """Whether another rank updates the parameter."""
    replaced: bool = False
    """Whether the optimizer has assigned `.data`."""
    final_grad: torch.Tensor | None = None

    def begin(self) -> None:
        self.tensor.data = self.master
        self.tensor.requires_grad_(self.param.requires_grad)
        self.tensor.grad = self.grad

    def pass_on_attributes(self) -> None:
        """After end_proxies(), gives the parameter what was assigned to the proxy."""
        self.param.requires_grad_(self.tensor.requires_grad)
        if self.final_grad is self.grad:
            return
        if self.final_grad is None:
            self.param.grad = None
        elif self.grad is not None and self.param.grad_dtype in (None, self.grad.dtype):
            self.grad.copy_(self.final_grad)
        else:
            grad = self.final_grad.to(self.param.grad_dtype)
            placed = dtensors.is_dtensor(self.param)
            self.param.grad = dtensors.placed_like(grad, self.param) if placed else grad


def end_proxies(proxies: list[MasterProxy], optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Leaves the optimizers' values in the masters. The groups must still have the proxies."""
    for proxy in proxies:
        proxy.final_grad = proxy.tensor.grad
        proxy.replaced = storage_of(proxy.tensor) != storage_of(proxy.master)
    if replaced := [proxy for proxy in proxies if proxy.replaced]:
        # After a swap, an optimizer has kept the memory that is about to be overwritten.
        homes = {storage_of(proxy.master) for proxy in replaced}
        for optimizer in optimizers:
            listed = {id(param) for group in optimizer.param_groups for param in group["params"]}
            for kept in tree_leaves(vars(optimizer)):
                if storage_of(kept) in homes and id(kept) not in listed:
                    kept.data = kept.data.clone()
        for proxy in replaced:
            proxy.master.copy_(proxy.tensor.detach())
    for proxy in proxies:
        proxy.tensor.grad = None
        proxy.tensor.data = proxy.master.new_empty(0)


def _is_from(optimizer: Optimizer, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(optimizer).__mro__)


def needs_whole_tensors(optimizer: Optimizer, elementwise: bool) -> bool:
    """`elementwise` is the user's word on optimizers that gradbuf does not know."""
    if isinstance(optimizer, optim.Muon) or _quantizes_in_blocks(optimizer):
        return True
    return not elementwise and type(optimizer) not in _ELEMENTWISE


def _quantizes_in_blocks(optimizer: Optimizer) -> bool:
    if _is_from(optimizer, "bitsandbytes"):
        return getattr(getattr(optimizer, "args", None), "optim_bits", 32) < 32
    return _is_from(optimizer, "torchao") and getattr(optimizer, "block_size", math.inf) < math.inf


@contextlib.contextmanager
def overrides_carried(optimizer: Any, proxies: Iterable[MasterProxy]) -> Iterator[None]:
    """bitsandbytes finds a parameter's own settings by its id. Enter it before showing masters."""
    if not _is_from(optimizer, "bitsandbytes"):
        yield
        return
    if not optimizer.initialized:
        # Through the instance it would see proxies.
        type(optimizer).check_overrides(optimizer)
    by_id = optimizer.mng.pid2config
    carried = {id(p.tensor): by_id[id(p.param)] for p in proxies if id(p.param) in by_id}
    by_id.update(carried)
    try:
        yield
    finally:
        for key in carried:
            del by_id[key]


def unpacked(optimizer: Optimizer, state: State) -> State:
    """A parameter's state as step() needs it. The state_dict() of bitsandbytes nests part of it."""
    nest = getattr(optimizer, "_FSDP_WRAPPED_QUANT_STATE_KEY", None)
    if nest is None or nest not in state:
        return state
    return {key: value for key, value in state.items() if key != nest} | state[nest]
