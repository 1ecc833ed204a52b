"""Moves sharded state between ranks, when wrapping again has cut the parameters elsewhere."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from gradbuf._buffers.shard import Shard
from gradbuf._engine.engine import Engine
from gradbuf.optim import _state


def reshard(
    engine: Engine,
    params: Sequence[torch.Tensor],
    states: dict[torch.Tensor, dict[Any, Any]],
    shards: dict[torch.Tensor, Shard],
) -> None:
    """Collective. `slices` says what each state covers. A frozen parameter's becomes whole.

    State that these ranks do not hold exactly once stays as it is, and the step refuses it.
    """
    device = engine.inventory.device
    targets = [engine.buffer.shards.get(engine.slots[id(param)]) for param in params]
    moved = [shards[param] != target for param, target in zip(params, targets, strict=True)]
    anywhere = _state.summed(torch.tensor(moved, dtype=torch.int32).to(device), engine).tolist()
    for param, target in itertools.compress(zip(params, targets, strict=True), anywhere):
        held, state = shards[param], states.get(param, {})
        holders = _state.gathered(
            torch.ones(held.numel, dtype=torch.uint8, device=device), held, engine
        )
        if not (holders == 1).all():
            continue
        for key in sorted(state, key=str):
            if _state.is_per_element(key, state[key], param, held):
                whole = _state.gathered(state[key], held, engine)
                state[key] = whole if target is None else target.cut(whole).clone()
        del shards[param]
        if target is not None:
            shards[param] = target
