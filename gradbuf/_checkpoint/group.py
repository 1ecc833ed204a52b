"""The ranks that save or load a checkpoint together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from gradbuf import _devices
from gradbuf._comm.parallel import ModelPosition
from gradbuf._comm.rendezvous import meet
from gradbuf._ddp.wrapper import DistributedDataParallel, position_of
from gradbuf._engine.registry import owner_of
from gradbuf._errors import cause_of

AXES = ("pipeline", "tensor", "expert")
_Value = TypeVar("_Value")


class AgreedError(RuntimeError):
    """All ranks raise it at the same point, so none of them goes on."""


@contextlib.contextmanager
def _together(group: dist.ProcessGroup | None, call: str, outcome: str) -> Iterator[None]:
    rendezvous = meet(group if group is not None and group.size() > 1 else None, f"call {call}()")
    try:
        yield
    except Exception as error:
        cause = cause_of(error).rstrip(".") or type(error).__name__
        kind: type[RuntimeError] = AgreedError
        try:
            rendezvous.first_problem(f"on rank {0 if group is None else dist.get_rank()}, {cause}")
        except RuntimeError:
            # The block's own error says more than that others did not come.
            kind = RuntimeError
        raise kind(f"gradbuf: {cause}. {outcome}.") from error
    if problem := rendezvous.first_problem(None):
        raise AgreedError(f"gradbuf: {problem}. {outcome}.")


def _wrong_argument(model: object, group: object) -> Exception | None:
    if not isinstance(model, nn.Module):
        return TypeError(f"gradbuf: model must be a torch.nn.Module, not {type(model).__name__}.")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        return ValueError(f"gradbuf: process_group must be a process group, not {group!r}.")
    return None


@dataclass(frozen=True)
class CheckpointGroup:
    group: dist.ProcessGroup | None
    position: ModelPosition
    device: torch.device
    call: str
    outcome: str
    """What holds if the call fails."""

    @staticmethod
    def of(
        model: nn.Module, group: dist.ProcessGroup | None, call: str, outcome: str
    ) -> CheckpointGroup:
        """If it raises, so does the other ranks' first together()."""
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"gradbuf: this rank is not a member of process_group ({group!r}).")
        error = _wrong_argument(model, group)
        if not isinstance(group, dist.ProcessGroup):
            group = dist.group.WORLD if dist.is_initialized() else None
        if error is not None:
            with contextlib.suppress(RuntimeError), _together(group, call, outcome):
                raise error
            raise error
        # By the parameters, since `model` may be a wrapper's module. By the wrappers too, since
        # a copy of one has no engine yet.
        owners = dict.fromkeys(map(owner_of, model.parameters()))
        positions = [owner.settings.position for owner in owners if owner]
        wrappers = (m for m in model.modules() if isinstance(m, DistributedDataParallel))
        positions += map(position_of, wrappers)
        position = max(
            positions, key=lambda p: [getattr(p, axis)[1] for axis in AXES], default=ModelPosition()
        )
        accelerators = _devices.accelerators()
        devices = (tensor.device for tensor in model.parameters() if tensor.device in accelerators)
        return CheckpointGroup(group, position, next(devices, torch.device("cpu")), call, outcome)

    @property
    def members(self) -> list[int]:
        return [0] if self.group is None else dist.get_process_group_ranks(self.group)

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        return _devices.made_current(self.device)

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def world(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def coordinates(self) -> dict[str, int]:
        """Along each axis that is split."""
        return {axis: getattr(self.position, axis)[0] for axis in self.sizes}

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: size for axis in AXES if (size := getattr(self.position, axis)[1]) > 1}

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def together(self) -> contextlib.AbstractContextManager[None]:
        """If the block raises on any rank, all raise. A rank that does not come is named."""
        return _together(self.group, self.call, self.outcome)
