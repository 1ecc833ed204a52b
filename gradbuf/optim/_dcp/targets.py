"""Remembers, for the tensors that state_dict() hands out, which part of a parameter they cover."""

from dataclasses import dataclass

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from gradbuf._buffers import LocalTensor, Region, Shard
from gradbuf._torch.dtensors import local_of, placed_like
from gradbuf.optim import _split_state, _state
from gradbuf.optim._state import State

# Stands for the state of a parameter that has none, since torch's tools pass over an empty dict.
NO_STATE = "gradbuf_no_state"

# Tensors are all that torch's tools leave as it is when they rearrange a state_dict().
_targets = WeakTensorKeyDictionary()


@dataclass(frozen=True)
class Target:
    """What this rank must read of a parameter's state."""

    param: torch.Tensor
    """Like the parameter but on the meta device, so that a state_dict() keeps no weight alive."""
    shard: Shard | None
    subclasses: bool
    """Whether the state may have tensor subclasses, as another package's optimizer makes them."""
    trainable: bool

    @staticmethod
    def of(param: torch.Tensor, shard: Shard | None, subclasses: bool) -> "Target":
        local = local_of(param)
        like = torch.empty_strided(local.shape, local.stride(), device="meta")
        like = like if local is param else placed_like(like, param)
        return Target(like, shard, subclasses, param.requires_grad)

    @staticmethod
    def whole(param: torch.Tensor, subclasses: bool) -> "Target":
        """For the state that the unsplit model would have."""
        like = torch.empty(param.shape, device="meta")
        return Target(like, None, subclasses, param.requires_grad)

    def empty_entry(self, name: str, dtype: torch.dtype) -> tuple[str, torch.Tensor]:
        """A per-element entry on the host, with the key that state_dict() gives it."""
        if self.shard is None:
            tensor = torch.empty_like(local_of(self.param), dtype=dtype, device="cpu")
        else:
            tensor = torch.empty(self.shard.numel, dtype=dtype, device="cpu")
        state = _state.with_shard_keys({name: tensor}, self.param, self.shard)
        return _split_state.exported(state, self.param).popitem()

    def place(self, entry: torch.Tensor) -> LocalTensor:
        return LocalTensor(local_of(entry), self.shard, Region.of("a parameter", self.param))


def no_state() -> State:
    return {NO_STATE: torch.zeros((), device="cpu")}


def without_marker(state: State) -> State:
    return {key: value for key, value in state.items() if key != NO_STATE}


def remember(state: State, target: Target) -> None:
    for value in filter(torch.is_tensor, state.values()):
        _targets[value] = target


def target_of(state: State) -> Target | None:
    """None unless one of gradbuf's optimizers has handed out this state."""
    found = (_targets.get(value) for value in state.values() if torch.is_tensor(value))
    return next(filter(None, found), None)
