"""Moves the shards of a state_dict() of format 1, whose default buckets were cut elsewhere."""

from collections.abc import Sequence

import torch

from gradbuf._buffers import BucketCaps, Shard
from gradbuf._comm import Rendezvous
from gradbuf._engine import Engine
from gradbuf._torch import tree_map_only
from gradbuf.optim import _state
from gradbuf.optim._state import LocalParam, State


def are_cut_elsewhere(engine: Engine) -> bool:
    """If not, each rank can load by itself."""
    is_default = engine.settings.layout is None
    return is_default and not engine.buffer.is_cut_as_by(BucketCaps.from_mb(25, None))


def _check_within(name: str, held: Shard | None, param: torch.Tensor) -> None:
    if held and (held.stop > param.numel() or sorted(held.order) != list(range(param.dim()))):
        raise ValueError(
            f"gradbuf: the saved state of {name} is a slice of a parameter of another shape."
        )


def recut(
    rendezvous: Rendezvous, params: Sequence[LocalParam], saved: Sequence[State]
) -> list[State]:
    """Collective. Returns the saved state of each parameter, for the shard that it has now.

    State that these ranks do not hold exactly once stays as it is, for the caller to refuse.
    """
    states: dict[torch.Tensor, State] = {}
    held: dict[torch.Tensor, Shard] = {}
    fingerprint = []
    with rendezvous.raising_together():
        for local, entries in zip(params, saved, strict=True):
            _state.check_unmixed(f"'{local.name}'", entries, local.param)
            state, shard = _state.with_plain_keys(entries, local.param)
            _check_within(f"'{local.name}'", shard, local.param)
            states[local.param] = state
            if shard is not None:
                held[local.param] = shard
            outline = _state.outline(state, local.param, shard)
            fingerprint += [f"{entry} in '{local.name}'" for entry in outline]
    moves = any(held.get(local.param, local.shard) != local.shard for local in params)
    if not rendezvous.first_problem("moves" if moves else None):
        return list(saved)
    if difference := rendezvous.first_difference(fingerprint):
        raise ValueError(
            "gradbuf: the optimizer's state was saved with other buckets, and its slices cannot be "
            f"cut anew: {difference}. Wrap the model with the bucket size that saved it. The "
            "default was then bucket_cap_mb=25."
        )
    for local in [local for local in params if local.param in held]:
        param = local.param
        _state.reshard(local.engine, [param], [local.shard], states, held)
        # The device still has the optimizer's present state.
        states[param] = tree_map_only(torch.Tensor, torch.Tensor.cpu, states[param])
    return [_state.with_shard_keys(state, p, held.get(p)) for p, state in states.items()]
