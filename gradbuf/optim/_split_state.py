"""The state of a DTensor parameter. In the optimizer it is plain, and has the local shard's shape.

Outside, nothing may take it for another tensor rank's. So in a state_dict() it is a DTensor, as in
torch's optimizers, or a flat slice whose key names the local shard: "exp_avg#1of2by0@64:128@0,1".
"""

from collections.abc import Iterator
from typing import Any

import torch

from gradbuf._buffers import Region
from gradbuf._comm import Rendezvous, meet
from gradbuf._torch import dtensors, tree_leaves
from gradbuf.optim import _state
from gradbuf.optim._state import SHARD_KEY, State


def _tag(param: torch.Tensor) -> str:
    return f"#{part}" if (part := dtensors.describe_part(param)) else ""


def exported(state: State, param: torch.Tensor) -> State:
    """Takes the result of with_shard_keys(). It copies nothing."""
    if not dtensors.is_dtensor(param):
        return state
    result = {}
    for key, value in state.items():
        if match := SHARD_KEY.fullmatch(str(key)):
            key = match[1] + _tag(param) + key[match.end(1) :]
        elif _state.is_per_element(key, value, param, None) and not _state.is_opaque(value):
            value = dtensors.placed_like(value.detach(), param)
        result[key] = value
    return result


def _untagged(name: str, key: Any, param: torch.Tensor) -> Any:
    if not (match := SHARD_KEY.fullmatch(str(key))):
        return key
    entry, tag = match[1].partition("#")[0], _tag(param)
    if match[1] != entry + tag:
        raise ValueError(
            f"gradbuf: the saved {key} of {name} is a slice of another tensor rank's shard, or was "
            "split in another way. gradbuf.save_checkpoint() and load_checkpoint() move state "
            "between ranks and layouts."
        )
    return entry + key[match.end(1) :]


def _local_value(name: str, key: Any, value: Any, param: torch.Tensor) -> Any:
    if dtensors.is_dtensor(value):
        if dtensors.describe_part(value) != dtensors.describe_part(param):
            raise ValueError(
                f"gradbuf: the saved {key} of {name} is a DTensor that is not split as the "
                "parameter is. Load a full_state_dict(), or use gradbuf.load_checkpoint()."
            )
        return dtensors.local_of(value)
    if torch.is_tensor(value) and value.shape == param.shape and not SHARD_KEY.fullmatch(str(key)):
        if (region := Region.of(name, param)) is not None:
            _state.check_cuttable(name, {key: value})
            return region.cut(value)
    return value


def imported(name: str, state: State, param: torch.Tensor) -> State:
    """Takes the result of exported(), or the state of the unsplit parameter. Not collective."""
    return {
        _untagged(name, key, param): _local_value(name, key, value, param)
        for key, value in state.items()
    }


def progress(state: State) -> str:
    """The parts of a DTensor's state can be joined only if this is equal on their ranks."""
    if not state:
        return "no state"
    return (
        f"the state of step {float(dtensors.local_of(state['step'])):.0f}"
        if "step" in state
        else "state"
    )


def meet_other_parts(params: list[torch.Tensor], call: str) -> Iterator[Rendezvous]:
    """Collective. One for each group that joined() would use."""
    split = (param for param in params if dtensors.parts_of(param) > 1)
    for group in dict.fromkeys(g for param in split for g in dtensors.splitting_groups(param)):
        yield meet(group, call)


def check_not_nested(name: str, state: State, shape: tuple[int, ...]) -> None:
    """`shape` is that of this rank's elements. Inside a container, nothing marks them as a part."""
    for key, value in state.items():
        leaves = () if torch.is_tensor(value) else tree_leaves(value)
        if any(torch.is_tensor(leaf) and leaf.shape == shape for leaf in leaves):
            raise ValueError(
                f"gradbuf: the {key} of {name} has this rank's elements inside a "
                f"{type(value).__name__}, so the ranks' parts cannot be joined. Save each rank's "
                "own state_dict() with torch.save()."
            )


def joined(key: object, value: Any, param: torch.Tensor) -> Any:
    """Collective over the mesh. The entry as the unsplit parameter would have it."""
    region = Region.of("a parameter", param)
    if region is not None:
        check_not_nested("a DTensor", {key: value}, region.local_shape)
    if region is None or not _state.is_per_element(key, value, param, None):
        return value
    _state.check_cuttable("a DTensor", {key: value})
    # full_tensor() fails on a strided shard in torch 2.11. Adding zeros to the bits changes none.
    whole = region.among_zeros(value.detach().to(param.device))
    for group in dtensors.splitting_groups(param):
        torch.distributed.all_reduce(whole.view(-1).view(torch.uint8), group=group)
    return whole
