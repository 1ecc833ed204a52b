"""Takes part in torch's Join, for ranks whose data ends at different steps.

Join pairs one all-reduce of each active rank with one call of main_hook() on each joined rank.
Active ranks make theirs once per sync, not once per forward, so no_sync() needs no matching.
"""

from __future__ import annotations

import collections
import functools
import gc
import weakref
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from gradbuf import _C
from gradbuf._comm import meet, stall
from gradbuf._engine import Engine, registry
from gradbuf._errors import warn
from gradbuf._torch import join_config_of, map_plain_tensors

_Key = tuple[str, tuple[int | None, ...], int]

# The hooks whose Join still exists, oldest first.
_hooks: list[weakref.ref[GradbufJoinHook]] = []


def throws_early(joinable: Joinable) -> bool:
    """Such a Join must hear from forward, before any collective of the model's own."""
    config = join_config_of(joinable)
    return bool(config.enable and config.throw_on_early_termination)


def check_can_join(engine: Engine) -> None:
    def will_shard() -> bool:
        bindings = map(registry.binding_of, _optimizers_of(engine).values())
        return any(binding.will_shard() for binding in filter(None, bindings))

    if will_shard():
        # The ranks must agree, and an optimizer that was dropped may still be alive on some.
        gc.collect()
    if will_shard() or any(member.reducer.sharded for member in engine.group.engines):
        raise RuntimeError(
            "gradbuf: join() is not possible with shard=True, since every rank must update its "
            "slice. Let a rank without data call optimizer.step() with no backward."
        )
    if engine.settings.has_experts or engine.settings.position.splits_model:
        raise RuntimeError(
            "gradbuf: join() is not possible in a model that is split across ranks, since the "
            "others need this rank's part. Give all ranks the same number of steps."
        )


def _optimizers_of(engine: Engine) -> dict[_Key, Any]:
    """gradbuf's optimizers over the engine's parameters, under keys that all ranks share.

    A key ends with the number of newer optimizers over the same parameters. It cannot depend on
    steps, since a rank may have made none since wrapping.
    """
    found: dict[_Key, Any] = {}
    newer: collections.Counter[object] = collections.Counter()
    for optimizer in reversed(list(registry.optimizers.values())):
        slots = tuple(engine.slots.get(id(param)) for param in registry.params_of(optimizer))
        if any(slot is not None for slot in slots):
            kind = (type(optimizer).__name__, slots)
            found[(*kind, newer[kind])] = optimizer
            newer[kind] += 1
    return found


def _settings(state: dict[str, Any]) -> list[list[object]]:
    return [[v for v in group.values() if isinstance(v, float)] for group in state["param_groups"]]


def _plain_tensors(state: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_plain_tensors(note, state)
    return found


def _check_counterparts(sent: Collection[_Key], own: Collection[_Key]) -> None:
    def slots_only_in(keys: Collection[_Key], others: Collection[_Key]) -> set[int | None]:
        return {slot for key in keys if key not in others for slot in key[1]} - {None}

    if slots_only_in(sent, own) & slots_only_in(own, sent):
        raise RuntimeError(
            "gradbuf: its optimizer has other parameters than that of the rank that finished last, "
            "so it cannot take over the state. Add groups before join() or after it."
        )


def _copy_optimizers(engine: Engine, root: int, group: dist.ProcessGroup) -> None:
    """Ranks that missed steps would otherwise go on with other moments and another loss scale."""
    if any(key[-1] for key in _optimizers_of(engine)):
        gc.collect()
    alive = _optimizers_of(engine)
    sends = engine.comm.rank == root
    in_use = {k: o for k, o in alive.items() if (b := registry.binding_of(o)) and b.serves(engine)}
    states = {key: optimizer.state_dict() for key, optimizer in in_use.items()} if sends else None
    outline: list[Any] = [map_plain_tensors(lambda tensor: tensor.to("meta"), states)]
    dist.broadcast_object_list(outline, group=group, group_src=root, device=engine.comm.device)
    with meet(group, "leave join()").raising_together():
        _check_counterparts(outline[0], alive)
    if not sends:
        empty = functools.partial(torch.empty_like, device=engine.comm.device)
        states = map_plain_tensors(empty, outline[0])
    engine.comm.broadcast(_plain_tensors(states), root)
    for key, optimizer in () if sends else alive.items():
        if states and key in states:
            if _settings(optimizer.state_dict()) != _settings(states[key]):
                warn(
                    "after join(), this rank's optimizer has another learning rate than "
                    "that of the rank that finished last. It gets that rank's, but its scheduler "
                    "is still behind. Advance it, or a later step will find that the ranks differ."
                )
            optimizer.load_state_dict(states[key])


def _live_hooks() -> list[GradbufJoinHook]:
    _hooks[:] = [ref for ref in _hooks if ref() is not None]
    return [hook for ref in _hooks if (hook := ref()) is not None]


def _stop_joining(engine: Engine) -> None:
    if all(hook.engine is not engine for hook in _live_hooks()):
        engine.set_joining(_C.Joining.NO, engine.on_sync)


class GradbufJoinHook(JoinHook):
    """Join tells nobody when it is entered, so a wrapper is joining while its hook exists."""

    def __init__(
        self, joinable: Joinable, engine: Engine, divide_by_initial_world_size: bool
    ) -> None:
        check_can_join(engine)
        self.engine = engine
        self._joinable = joinable
        wrapper = weakref.ref(joinable)

        def notify() -> None:
            alive = wrapper()
            if alive is not None and not throws_early(alive):
                Join.notify_join_context(alive)

        by_world, by_active = _C.Joining.DIVIDE_BY_WORLD, _C.Joining.DIVIDE_BY_ACTIVE
        engine.set_joining(by_world if divide_by_initial_world_size else by_active, notify)
        # An earlier Join of this wrapper has lost its settings to the new one.
        _hooks[:] = [weakref.ref(hook) for hook in _live_hooks() if hook.engine is not engine]
        _hooks.append(weakref.ref(self))
        weakref.finalize(self, _stop_joining, engine).atexit = False

    def is_first(self) -> bool:
        return bool(join_config_of(self._joinable).is_first_joinable)

    def _serves_context(self) -> bool:
        """One sync covers all wrappers of a CommContext, so only one of their hooks serves it."""
        peers = [hook for hook in _live_hooks() if hook.engine.comm is self.engine.comm]
        if any(hook.is_first() for hook in (self, *peers)):
            return self.is_first()
        return peers[0].engine is self.engine

    def main_hook(self) -> None:
        if self._serves_context():
            with stall.during("backward() or optimizer.step() inside join()"):
                self.engine.comm.sequencer.serve_as_joined()

    def post_hook(self, is_last_joiner: bool) -> None:
        engine = self.engine
        engine.comm.sequencer.leave_join(engine.reducer, not is_last_joiner)
        engine.group.forget_abort()
        root = torch.tensor(engine.comm.rank if is_last_joiner else -1, device=engine.comm.device)
        dist.all_reduce(root, dist.ReduceOp.MAX, self._joinable.join_process_group)
        engine.broadcast_state(int(root), engine.reducer.has_buffers)
        _copy_optimizers(engine, int(root), self._joinable.join_process_group)
