"""Watches the optimizers that are not gradbuf's, so that none steps on unreduced gradients."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradbuf._comm import stall
from gradbuf._engine.engine import Engine, finish, owner_of, owners

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _params(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _engines(optimizer: Optimizer) -> list[Engine]:
    # gradbuf's own optimizers finish the sync and count their steps themselves.
    if hasattr(optimizer, "_binding"):
        return []
    owners = (
        owner_of(param) if param.requires_grad else owners.get(id(param))
        for param in _params(optimizer)
    )
    return list(filter(None, dict.fromkeys(owners)))


def _only_makes_state() -> bool:
    """torch.distributed.checkpoint makes a step on zeros for that, perhaps on one rank alone."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in frames)


@torch._disable_dynamo
def _reduce_what_is_owed(optimizer: Optimizer, engines: list[Engine]) -> None:
    owing: list[Engine] = []
    for engine in dict.fromkeys(member for own in engines for member in own.family):
        if engine.data_size > 1 and engine.settings.publishes_grad:
            if engine.reducer.in_pass:
                engine.comm.sequencer.check_idle(engine.reducer, "optimizer.step()")
            if engine.steps.owes_sync(optimizer) and not engine.family[0].aborted:
                owing += engine.family
    if owing and not _only_makes_state():
        syncs = {engine: engine.reducer.syncs for engine in owing}
        for engine in syncs:
            engine.reducer.sync_next_backward = True
        with stall.during("optimizer.step() with gradients that were assigned to .grad"):
            finish(list(syncs))
        for engine, before in syncs.items():
            engine.steps.note_syncs(optimizer, engine.reducer.syncs - before)


@torch._disable_dynamo
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Arguments | None:
    if not (engines := _engines(optimizer)):
        return None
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


@torch._disable_dynamo
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for engine in _engines(optimizer):
        for member in engine.family:
            member.note_step(optimizer)
        engine.reducer.count_update()


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
