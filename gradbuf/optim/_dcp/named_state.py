"""Arranges what set_state_dict() is given, by the parameters' names, for load_state_dict().

torch's own way first steps the optimizer, and then takes only the entries that the step has made.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from gradbuf._engine import registry
from gradbuf._torch import dtensors, map_plain_tensors
from gradbuf.optim._dcp import flat, targets
from gradbuf.optim._state import EXTRAS, SHARD_KEY, State
from gradbuf.optim._whole_state import HELD_BY

_Names = Mapping[torch.Tensor, Iterable[str]]


class _ByName(NamedTuple):
    states: dict[str, State]
    settings: dict[str, State]
    empty_groups: Iterator[State]
    """No name leads to these, so they go by their order."""


def gradbuf_optimizer_in(optimizer: Any) -> Optimizer | None:
    """Itself, or the one inside a framework's wrapper."""
    while optimizer is not None and registry.binding_of(optimizer) is None:
        optimizer = vars(optimizer).get("optimizer") if isinstance(optimizer, Optimizer) else None
    return optimizer


def for_other_optimizers(saved: dict[str, Any]) -> dict[str, Any]:
    """They would take our mark of a parameter without state for its state."""
    if not isinstance(states := saved.get("state"), dict):
        return saved
    marked = [name for name, s in states.items() if isinstance(s, dict) and targets.NO_STATE in s]
    return saved | {"state": states | {name: {} for name in marked}} if marked else saved


def arranged_for(
    optimizers: Sequence[Optimizer], saved: dict[str, Any], names: _Names, options: Any
) -> Iterator[dict[str, Any]]:
    """A state_dict() for each optimizer. Collective with broadcast_from_rank0."""
    if options.broadcast_from_rank0:
        saved = _from_rank_0(saved, registry.params_of(optimizers[0])[0].device)
    groups = saved.get("param_groups", ())
    if "state" in saved:
        states, settings = saved["state"], {name: g for g in groups for name in g["params"]}
    else:
        parts = flat.take_apart(dict(saved))
        states, settings = flat.section(parts, flat.STATE), flat.section(parts, flat.GROUPS)
    numbered = bool(settings) and all(isinstance(name, int) for name in settings)
    by_name = _ByName(states, settings, (group for group in groups if not group["params"]))
    for optimizer in optimizers:
        yield saved if numbered else _arranged(optimizer, by_name, names, options.strict)


def _arranged(optimizer: Optimizer, saved: _ByName, names: _Names, strict: bool) -> dict[str, Any]:
    """A parameter that is in a saved group and has no state was never used, and starts afresh."""
    states, settings, empty_groups = saved
    groups, extras, own_states = [], {}, {}
    for group in optimizer.param_groups:
        listed, values = [], group if group["params"] else next(empty_groups, group)
        for param in group["params"]:
            # A tied weight has several names, and is saved under one.
            aliases = sorted(names[param])
            name = next((n for n in aliases if n in settings or n in states), aliases[0])
            if strict and param.requires_grad and name not in settings and name not in states:
                raise RuntimeError(
                    f"gradbuf: the saved optimizer has no parameter '{name}'. To start its state "
                    "afresh, pass StateDictOptions(strict=False)."
                )
            listed.append(name)
            values = settings.get(name, values)
            own_states[name] = states.get(name, {})
        if EXTRAS in values:
            extras = {EXTRAS: values[EXTRAS]}
        groups.append({k: v for k, v in values.items() if k != EXTRAS} | {"params": listed})
    # The groups may have been saved in another order.
    groups[0] |= extras
    return {"state": own_states, "param_groups": groups}


def _is_one_ranks_part(value: object) -> bool:
    if not isinstance(value, Mapping):
        return dtensors.is_dtensor(value)
    marked = (SHARD_KEY.fullmatch(key) or key.endswith(HELD_BY) for key in map(str, value))
    return any(marked) or any(map(_is_one_ranks_part, value.values()))


def _from_rank_0(saved: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Collective. The device holds one tensor at a time."""
    sends, outline = dist.get_rank() == 0, [None]
    if sends and not _is_one_ranks_part(saved):
        outline = [map_plain_tensors(lambda tensor: tensor.to("meta"), saved)]
    dist.broadcast_object_list(outline, src=0)
    if outline[0] is None:
        raise RuntimeError(
            "gradbuf: broadcast_from_rank0 needs the full state, and rank 0 has only its own part. "
            "Get the state with full_state_dict=True, or set it without these options."
        )

    def broadcast(tensor: torch.Tensor) -> torch.Tensor:
        wire = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        if wire.numel() > 0:
            sent = wire.copy_(tensor) if sends else wire
            dist.broadcast(sent.view(-1).view(torch.uint8), src=0)
        return tensor if sends else wire.cpu()

    return map_plain_tensors(broadcast, saved if sends else outline[0])
