"""The ranks that save or load a checkpoint together."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from gradbuf import _devices
from gradbuf._comm import Rendezvous, meet
from gradbuf._ddp.wrapper import DistributedDataParallel, position_of
from gradbuf._engine import owner_of
from gradbuf._errors import cause_of
from gradbuf._torch import dtensors

AXES = ("pipeline", "tensor", "expert")
_Value = TypeVar("_Value")


class AgreedError(RuntimeError):
    """All ranks raise it at the same point, so none of them goes on."""


def _position(model: nn.Module) -> list[tuple[int, int]]:
    """(rank, size) along each of AXES, of the wrapper that splits the model most."""
    # By the parameters, since `model` may be a wrapper's module. By the wrappers too, since a copy
    # of one has no engine yet.
    owners = dict.fromkeys(map(owner_of, model.parameters()))
    positions = [owner.settings.position for owner in owners if owner]
    positions += [position_of(m) for m in model.modules() if isinstance(m, DistributedDataParallel)]
    found = ([getattr(position, axis) for axis in AXES] for position in positions)
    return max(found, key=lambda axes: [size for _, size in axes], default=[(0, 1)] * len(AXES))


def _wrong_argument(model: object, group: object) -> Exception | None:
    if not isinstance(model, nn.Module):
        return TypeError(f"gradbuf: model must be a torch.nn.Module, not {type(model).__name__}.")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        return ValueError(f"gradbuf: process_group must be a process group, not {group!r}.")
    return None


class CheckpointGroup:
    def __init__(self, model: nn.Module, group: object, call: str, outcome: str) -> None:
        """`outcome` is what holds if `call` fails. If this raises, so do the others' together()."""
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"gradbuf: this rank is not a member of process_group ({group!r}).")
        error = _wrong_argument(model, group)
        if not isinstance(group, dist.ProcessGroup):
            group = dist.group.WORLD if dist.is_initialized() else None
        self.group: dist.ProcessGroup | None = group
        self.call, self.outcome = call, outcome
        self.rank, self.world = (0, 1) if group is None else (group.rank(), group.size())
        self.members = [0] if group is None else dist.get_process_group_ranks(group)
        if error is not None:
            with contextlib.suppress(RuntimeError), self.together():
                raise error
            raise error
        axes = dict(zip(AXES, _position(model), strict=True))
        # Both have only the axes along which the model is split.
        self.sizes = {axis: size for axis, (_, size) in axes.items() if size > 1}
        self.coordinates = {axis: axes[axis][0] for axis in self.sizes}
        # This rank's index, and the size, of a tensor axis that those two leave out.
        self.placed = (0, 1)
        # For each index on that axis, the first rank that has it and these coordinates.
        self.tensor_ranks: list[int] = []
        accelerators = _devices.accelerators()
        devices = (tensor.device for tensor in model.parameters() if tensor.device in accelerators)
        self.device = next(devices, torch.device("cpu"))

    def leave_tensor_axis_to_dtensors(self, model: nn.Module) -> None:
        """Collective. Unless parameters are split by hand too, the tensor size may then change."""
        params = list(model.parameters())
        plain = [param for param in params if not dtensors.is_dtensor(param)]
        marked = any(getattr(param, "tensor_model_parallel", False) for param in plain)
        placed, by_hand = zip(*self.gather((len(plain) < len(params), marked)), strict=True)
        if any(placed) and not any(by_hand) and "tensor" in self.sizes:
            self.placed = self.coordinates.pop("tensor"), self.sizes.pop("tensor")
            ranks = self.gather((self.coordinates, self.placed[0]))
            wanted = ((self.coordinates, index) for index in range(self.placed[1]))
            self.tensor_ranks = [ranks.index(place) for place in wanted if place in ranks]

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def gather_on_first(self, value: _Value) -> list[_Value] | None:
        """None on the other ranks."""
        values = [value] * self.world if self.rank == 0 else None
        if self.world > 1:
            dist.gather_object(value, values, self.members[0], self.group)
        return values

    def scatter(self, values: list[_Value] | None) -> _Value:
        """Returns this rank's element of the first rank's list."""
        received: list[Any] = [values and values[0]]
        if self.world > 1:
            dist.scatter_object_list(received, values, self.members[0], self.group)
        return received[0]

    def meet(self, own_connection: bool = False) -> Rendezvous:
        """A thread needs its `own_connection`: a wait in the store blocks all that share one."""
        rendezvous = meet(self.group if self.world > 1 else None, f"call {self.call}()")
        if own_connection and self.world > 1:
            rendezvous.store = rendezvous.store.clone()  # type: ignore[attr-defined]
        return rendezvous

    @contextlib.contextmanager
    def together(self, rendezvous: Rendezvous | None = None) -> Iterator[None]:
        """If the block raises on any rank, all raise. A rank that does not come is named."""
        rendezvous = rendezvous or self.meet()
        try:
            yield
        except Exception as error:
            cause = cause_of(error).rstrip(".") or type(error).__name__
            kind: type[RuntimeError] = AgreedError
            try:
                rendezvous.first_problem(f"on rank {self.members[self.rank]}, {cause}")
            except RuntimeError:
                # The block's own error says more than that others did not come.
                kind = RuntimeError
            raise kind(f"gradbuf: {cause}. {self.outcome}.") from error
        if problem := rendezvous.first_problem(None):
            raise AgreedError(f"gradbuf: {problem}. {self.outcome}.")
