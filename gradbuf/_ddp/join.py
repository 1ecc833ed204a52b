"""Takes part in torch's Join, for ranks whose data ends at different steps.

Join pairs one all-reduce of each active rank with one call of main_hook() on each joined rank.
Active ranks make theirs once per sync, not once per forward, so no_sync() needs no matching.
"""

from __future__ import annotations

import collections
import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass
from torch.utils._pytree import tree_map_only

from gradbuf import _C
from gradbuf._comm import stall
from gradbuf._comm.context import meet
from gradbuf._engine.engine import Engine, all_optimizers

_Key = tuple[str, tuple[int | None, ...], int]

# The hooks whose Join still exists, oldest first.
_hooks: list[weakref.ref[GradbufJoinHook]] = []


def throws_early(joinable: Joinable) -> bool:
    """Such a Join must hear from forward, before any collective of the model's own."""
    config = joinable._join_config
    return bool(config.enable and config.throw_on_early_termination)


def check_can_join(engine: Engine) -> None:
    def will_shard() -> bool:
        waiting = (o for o in _optimizers_of(engine).values() if not o._binding.has_met_a_wrapper)
        return any(optimizer._options.shard for optimizer in waiting)

    if will_shard():
        # So that all ranks have the same ones.
        gc.collect()
    if will_shard() or any(member.reducer.sharded for member in engine.family):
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
    """Those of gradbuf's that have its parameters, under keys that all ranks share.

    A key ends with the number of newer optimizers over the same parameters. It cannot depend on
    steps, since a rank may have made none since wrapping.
    """
    found: dict[_Key, Any] = {}
    newer: collections.Counter[object] = collections.Counter()
    for optimizer in reversed(list(all_optimizers.values())):
        slots = tuple(engine.slots.get(id(param)) for param in optimizer._params())
        if any(slot is not None for slot in slots):
            kind = (type(optimizer).__name__, slots)
            found[(*kind, newer[kind])] = optimizer
            newer[kind] += 1
    return found


def _settings(state: dict[str, Any]) -> list[list[object]]:
    return [[v for v in group.values() if isinstance(v, float)] for group in state["param_groups"]]


def _map_plain_tensors(function: Callable[[torch.Tensor], torch.Tensor], state: Any) -> Any:
    """Also reaches those inside a subclass, such as the codes and scales of quantized state."""

    def visit(tensor: torch.Tensor) -> torch.Tensor:
        if not is_traceable_wrapper_subclass(tensor):
            return function(tensor)
        return transform_subclass(tensor, lambda _, inner: visit(inner))

    return tree_map_only(torch.Tensor, visit, state)


def _plain_tensors(state: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    _map_plain_tensors(note, state)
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
    in_use = {key: found for key, found in alive.items() if found._binding.serves(engine)}
    states = {key: optimizer.state_dict() for key, optimizer in in_use.items()} if sends else None
    outline: list[Any] = [_map_plain_tensors(lambda tensor: tensor.to("meta"), states)]
    dist.broadcast_object_list(outline, group=group, group_src=root, device=engine.comm.device)
    with meet(group, "leave join()").raising_together():
        _check_counterparts(outline[0], alive)
    if not sends:
        empty = functools.partial(torch.empty_like, device=engine.comm.device)
        states = _map_plain_tensors(empty, outline[0])
    engine.comm.broadcast(_plain_tensors(states), root)
    for key, optimizer in () if sends else alive.items():
        if states and key in states:
            if _settings(optimizer.state_dict()) != _settings(states[key]):
                warnings.warn(
                    "gradbuf: after join(), this rank's optimizer has another learning rate than "
                    "that of the rank that finished last. It gets that rank's, but its scheduler "
                    "is still behind. Advance it, or a later step will find that the ranks differ.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            optimizer.load_state_dict(states[key])


def _live_hooks() -> list[GradbufJoinHook]:
    _hooks[:] = [ref for ref in _hooks if ref() is not None]
    return [hook for ref in _hooks if (hook := ref()) is not None]


def _stop_joining(engine: Engine) -> None:
    if all(hook.engine is not engine for hook in _live_hooks()):
        engine.reducer.joining = _C.Joining.NO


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

        engine.on_round = notify
        engine.reducer.joining = (
            _C.Joining.DIVIDE_BY_WORLD
            if divide_by_initial_world_size
            else _C.Joining.DIVIDE_BY_ACTIVE
        )
        # An earlier Join of this wrapper has lost its settings to the new one.
        _hooks[:] = [weakref.ref(hook) for hook in _live_hooks() if hook.engine is not engine]
        _hooks.append(weakref.ref(self))
        weakref.finalize(self, _stop_joining, engine).atexit = False

    def _serves_context(self) -> bool:
        # One round covers all wrappers of the channel.
        peers = [hook for hook in _live_hooks() if hook.engine.comm is self.engine.comm]
        leaders = [hook for hook in peers if hook._joinable._join_config.is_first_joinable]
        if self._joinable._join_config.is_first_joinable:
            return True
        return not leaders and peers[0].engine is self.engine

    def main_hook(self) -> None:
        if self._serves_context():
            with stall.during("backward() or optimizer.step() inside join()"):
                self.engine.comm.sequencer.serve_as_joined()

    def post_hook(self, is_last_joiner: bool) -> None:
        engine = self.engine
        engine.comm.sequencer.leave_join(engine.reducer, not is_last_joiner)
        engine.forget_abort()
        root = torch.tensor(engine.comm.rank if is_last_joiner else -1, device=engine.comm.device)
        dist.all_reduce(root, dist.ReduceOp.MAX, self._joinable.join_process_group)
        engine.broadcast_state(int(root), engine.reducer.has_buffers)
        _copy_optimizers(engine, int(root), self._joinable.join_process_group)
