"""Watches the optimizers that are not gradbuf's, so that none steps on unreduced gradients."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Adafactor, Muon, Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradbuf import _torch
from gradbuf._buffers import ShardedGrad
from gradbuf._engine.engine import Engine
from gradbuf._engine.group import finish
from gradbuf._engine.registry import binding_of, main_grad_owner, owner_of, params_of
from gradbuf._torch import dtensors

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _engines(optimizer: Optimizer) -> list[Engine]:
    # gradbuf's own optimizers finish the sync and count their steps themselves.
    if binding_of(optimizer) is not None:
        return []
    params = params_of(optimizer)
    owners = (owner_of(p) if p.requires_grad else main_grad_owner(p) for p in params)
    return list(filter(None, dict.fromkeys(owners)))


def _check_can_read(optimizer: Optimizer) -> None:
    """Before the step, which may decay the weights before it reads a gradient."""
    if any(
        isinstance(dtensors.local_of(param.grad), ShardedGrad) for param in params_of(optimizer)
    ):
        raise RuntimeError(
            f"gradbuf: {type(optimizer).__name__} needs whole gradients, and with shard_grads=True "
            "each rank has only a shard. Use gradbuf.optim.AdamW(..., shard=True), or "
            "gradbuf.optim.MixedPrecisionOptimizer(optimizer, shard=True)."
        )


def check_unsplit(optimizer: Optimizer, params: Iterable[torch.Tensor], hint: str = "") -> None:
    """For an optimizer that needs whole tensors."""
    for param in params:
        if dtensors.parts_of(param) > 1 and (engine := owner_of(param)):
            raise ValueError(
                f"gradbuf: '{engine.inventory.entries[engine.slots[id(param)]].name}' is a DTensor "
                f"that is split over the tensor ranks, and {type(optimizer).__name__} needs whole "
                "tensors. Give it to an optimizer that treats each element by itself, such as "
                f"AdamW.{hint}"
            )


@_torch.disable_dynamo
def _reduce_what_is_owed(optimizer: Optimizer, engines: list[Engine]) -> None:
    owing: list[Engine] = []
    for engine in dict.fromkeys(member for own in engines for member in own.group.engines):
        if engine.data_size > 1 and engine.settings.publishes_grad:
            if engine.reducer.in_pass:
                engine.comm.sequencer.check_idle(engine.reducer, "optimizer.step()")
            slots = engine.slots_of(params_of(optimizer))
            if engine.steps.owes_sync(optimizer, slots) and not engine.group.aborted:
                owing += engine.group.engines
    if owing and not _torch.initializing_optimizer_state():
        syncs = {engine: engine.reducer.syncs for engine in owing}
        for engine in syncs:
            engine.group.force_sync()
        finish(list(syncs), "optimizer.step() with gradients that were assigned to .grad")
        for engine, before in syncs.items():
            engine.steps.note_syncs(optimizer, engine.reducer.syncs - before)
    if any(engine.settings.shard_grads for engine in engines):
        _check_can_read(optimizer)


@_torch.disable_dynamo
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Arguments | None:
    if not (engines := _engines(optimizer)):
        return None
    if isinstance(optimizer, (Muon, Adafactor)):
        # On a split DTensor, these raise or round otherwise than on the whole.
        check_unsplit(optimizer, params_of(optimizer))
    # The first of `args` is the optimizer.
    closure: Callable[..., Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _reduce_what_is_owed(optimizer, engines)
        return None

    def then_reduce(*arguments: Any, **keywords: Any) -> Any:
        loss = closure(*arguments, **keywords)
        _reduce_what_is_owed(optimizer, engines)
        return loss

    if len(args) > 1:
        return (args[0], then_reduce, *args[2:]), kwargs
    return args, kwargs | {"closure": then_reduce}


@_torch.disable_dynamo
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for engine in _engines(optimizer):
        for member in engine.group.engines:
            member.steps.note(optimizer)
        engine.group.end_aborted_step()
        engine.reducer.count_step()


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
