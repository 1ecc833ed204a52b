"""A sharded optimizer's whole state, with a blank in place of each tensor that the ranks share."""

# ruff: noqa: SLF001

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradbuf import _devices
from gradbuf._buffers import Shard
from gradbuf._engine import Engine
from gradbuf._torch import dtensors, map_plain_tensors, tree_map_only
from gradbuf.optim import _state
from gradbuf.optim._interface import is_sharded

_MakeBlank = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class ScatteredTensor:
    """A tensor of the whole state. Each element is on one rank, and counts in memory order."""

    blank: torch.Tensor
    engine: Engine
    start: int = 0
    own: torch.Tensor | None = None
    """This rank's elements, flat."""
    weight: torch.Tensor | None = None
    """If they are a master's, the same elements of the weight."""

    def put_own(self, first: int, piece: torch.Tensor) -> None:
        """Copies what this rank has of the piece that begins with element `first`."""
        if self.own is None:
            return
        low, high = max(first, self.start), min(first + len(piece), self.start + len(self.own))
        if low < high:
            span = slice(low - self.start, high - self.start)
            own = self.own[span]
            values = own if self.weight is None else _state.merged(own, self.weight[span])
            piece[low - first : high - first].copy_(values)


class Outline(NamedTuple):
    state_dict: dict[str, Any]
    """As whole_state() returns it, but with the blanks of `tensors`."""
    tensors: list[ScatteredTensor]


class _Outliner:
    def __init__(self, make_blank: _MakeBlank) -> None:
        self._make_blank = make_blank
        self.tensors: list[ScatteredTensor] = []

    def _add(
        self, like: torch.Tensor, engine: Engine, part: Shard, own: Any, weight: Any
    ) -> torch.Tensor:
        if like.numel() == 0:
            return torch.empty_like(like, device="cpu")
        weight = None if weight is None or own is None else part.cut(weight.detach())
        blank = self._make_blank(like)
        self.tensors.append(ScatteredTensor(blank, engine, part.start, own, weight))
        return blank

    def sliced(self, own: torch.Tensor, held: Shard, engine: Engine, weight: Any) -> torch.Tensor:
        like = held.reshape(own.new_empty(math.prod(held.shape), device="meta"))
        return self._add(like, engine, held, own.detach(), weight)

    def held_whole(self, outline: Any, value: Any, engine: Engine, weight: Any) -> Any:
        """`value` is None on all ranks but the holder."""
        plains = iter(_plain_tensors(value))

        def add(like: torch.Tensor) -> torch.Tensor:
            plain = next(plains, None)
            if not like.is_meta:
                return like
            part = Shard.of(like, 0, like.numel())
            own = None if plain is None else part.cut(plain.detach())
            return self._add(like, engine, part, own, weight)

        return map_plain_tensors(add, outline)


def _plain_tensors(tree: Any) -> list[torch.Tensor]:
    found = []

    def note(plain: torch.Tensor) -> torch.Tensor:
        found.append(plain)
        return plain

    map_plain_tensors(note, tree)
    return found


def _without_values(plain: torch.Tensor) -> torch.Tensor:
    if plain.layout != torch.strided:
        return plain.detach().to("cpu", copy=True)
    return torch.empty_like(plain, device="meta")


def _outlines_from_holders(binding: Any, states: dict[Any, Any]) -> dict[int, Any]:
    """Collective. Of the parameters that one rank updates whole, by their indices."""
    found = ((i, binding.local_params.get(id(p))) for i, p in enumerate(binding.params()))
    whole = {index: local for index, local in found if local and local.holder is not None}
    own = {index: states.get(index, {}) for index, local in whole.items() if not local.elsewhere}
    by_rank = [map_plain_tensors(_without_values, own)]
    if whole and (engine := next(iter(whole.values())).engine).comm.world > 1:
        by_rank *= engine.comm.world
        with _devices.made_current(engine.inventory.device):
            dist.all_gather_object(by_rank, by_rank[0])
    return {index: outline for outlines in by_rank for index, outline in outlines.items()}


def outline_state(
    optimizer: Any, make_blank: _MakeBlank, wrapper_closed: bool = False
) -> Outline | None:
    """Collective. None unless the optimizer is sharded, and all ranks have the same model."""
    if not is_sharded(optimizer):
        return None
    if not wrapper_closed:
        optimizer._gradients.bind()
    binding, world = optimizer._binding, dist.get_world_size() if dist.is_initialized() else 1
    worlds = {local.engine.comm.world for local in binding.local_params.values()}
    if worlds != {world} or any(map(dtensors.is_dtensor, binding.params())):
        return None
    optimizer._agree_to_gather()
    saved, outliner = optimizer.state_dict(), _Outliner(make_blank)
    held_whole = _outlines_from_holders(binding, saved["state"])
    to_cpu = functools.partial(_state.moved, device="cpu", copy=True)
    for index, param in enumerate(binding.params()):
        state, held = _state.with_plain_keys(saved["state"].pop(index, {}), param)
        local, whole = binding.local_params.get(id(param)), {}
        for key, value in held_whole.get(index, state).items():
            weight = param if key == _state.MASTER else None
            if index in held_whole:
                own = None if local.elsewhere else state[key]
                whole[key] = outliner.held_whole(value, own, local.engine, weight)
            elif held is not None and _state.is_per_element(key, value, param, held):
                _state.check_shard(f"parameter {index}", held, binding.shard_of(param))
                whole[key] = outliner.sliced(value, held, local.engine, weight)
            else:
                value = value if weight is None else _state.merged(value, weight)
                whole[key] = tree_map_only(torch.Tensor, to_cpu, value)
        if whole:
            saved["state"][index] = whole
    # A scheduler writes into a learning rate that is a tensor.
    saved["param_groups"] = copy.deepcopy(saved["param_groups"])
    return Outline(saved, outliner.tensors)
