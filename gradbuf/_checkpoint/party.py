"""The ranks that save or load a checkpoint together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from gradbuf import _channel, _devices, _engine
from gradbuf._ddp import DistributedDataParallel
from gradbuf._parallel import Place

AXES = ("pipeline", "tensor", "expert")
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Party:
    group: dist.ProcessGroup | None
    place: Place
    device: torch.device

    @staticmethod
    def of(model: nn.Module, group: dist.ProcessGroup | None) -> Party:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"gradbuf: model must be a torch.nn.Module, not {type(model).__name__}."
            )
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        elif group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"gradbuf: this rank is not a member of process_group ({group!r}).")
        # By the parameters, since `model` may be a wrapper's module. By the wrappers too, since
        # a copy of one has no engine yet.
        owners = dict.fromkeys(map(_engine.owner_of, model.parameters()))
        places = [owner.settings.place for owner in owners if owner]
        places += [
            m._settings.place for m in model.modules() if isinstance(m, DistributedDataParallel)
        ]
        place = max(places, key=lambda p: [getattr(p, axis)[1] for axis in AXES], default=Place())
        accelerators = _devices.accelerators()
        devices = (tensor.device for tensor in model.parameters() if tensor.device in accelerators)
        return Party(group, place, next(devices, torch.device("cpu")))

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
        return {axis: getattr(self.place, axis)[0] for axis in self.sizes}

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: size for axis in AXES if (size := getattr(self.place, axis)[1]) > 1}

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    @contextlib.contextmanager
    def together(self, outcome: str) -> Iterator[None]:
        """If the block raises on any rank, all raise."""
        meeting = None
        if self.group is not None and self.world > 1:
            meeting = _channel.meet(self.group, "call save_checkpoint() or load_checkpoint()")
        try:
            yield
        except Exception as error:
            cause = str(error).removeprefix("gradbuf: ").rstrip(".")
            if meeting is not None:
                meeting.first_problem(f"on rank {dist.get_rank()}, {cause}")
            raise RuntimeError(f"gradbuf: {cause}. {outcome}.") from error
        if meeting is not None and (problem := meeting.first_problem(None)):
            raise RuntimeError(f"gradbuf: {problem}. {outcome}.")
