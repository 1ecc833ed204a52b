"""The ranks that save or load a checkpoint together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
from torch import nn

from gradbuf import _channel
from gradbuf._ddp import DistributedDataParallel
from gradbuf._parallel import Place

AXES = ("pipeline", "tensor", "expert")
_Value = TypeVar("_Value")


def _world() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_initialized() else None


@dataclass(frozen=True)
class Party:
    group: dist.ProcessGroup | None
    place: Place

    @staticmethod
    def of(model: nn.Module) -> Party:
        """The widest group among the model's wrappers. Without a wrapper, all ranks."""
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"gradbuf: model must be a torch.nn.Module, not {type(model).__name__}."
            )
        parties = []
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                place = Place()
                if isinstance(module, DistributedDataParallel):
                    place = module._settings.place
                parties.append(
                    Party(_world() if place.splits_model else module.process_group, place)
                )
        alone = Party(_world(), Place())
        return max(parties, key=lambda party: (party.world, party.sizes), default=alone)

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def world(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def coordinates(self) -> list[int]:
        return [getattr(self.place, axis)[0] for axis in AXES]

    @property
    def sizes(self) -> list[int]:
        return [getattr(self.place, axis)[1] for axis in AXES]

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    @contextlib.contextmanager
    def together(self, outcome: str) -> Iterator[None]:
        """If the block raises on any rank, all raise."""
        meeting = None if self.group is None or self.world == 1 else _channel.meet(self.group)
        try:
            yield
        except Exception as error:
            cause = str(error).removeprefix("gradbuf: ").rstrip(".")
            if meeting is not None:
                meeting.first_problem(f"on rank {dist.get_rank()}, {cause}")
            raise RuntimeError(f"gradbuf: {cause}. {outcome}.") from error
        if meeting is not None and (problem := meeting.first_problem(None)):
            raise RuntimeError(f"gradbuf: {problem}. {outcome}.")
