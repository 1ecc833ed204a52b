"""Data-, tensor-, pipeline- and expert-parallel groups: the user's own, or a split of the world."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gradbuf._comm import communicators
from gradbuf._comm.rendezvous import meet

_AXES = ("data", "tensor", "pipeline", "expert", "expert_data")


def _as_group(axis: str, given: object) -> dist.ProcessGroup:
    if isinstance(given, DeviceMesh) and given.ndim == 1:
        return given.get_group()
    if not isinstance(given, dist.ProcessGroup):
        raise ValueError(
            f"gradbuf: {axis} must be a process group that has this rank, or one dimension of a "
            f"mesh, as in mesh['dp']. It is {given!r}."
        )
    return given


@dataclass(frozen=True, kw_only=True, eq=False)
class ParallelGroups:
    """This rank's process groups. Build it from your own, or get it from parallel_groups().

    Each may be given as one dimension of a DeviceMesh. Leave out those that the model lacks.
    """

    data: dist.ProcessGroup
    tensor: dist.ProcessGroup = None  # type: ignore[assignment]
    pipeline: dist.ProcessGroup = None  # type: ignore[assignment]
    expert: dist.ProcessGroup = None  # type: ignore[assignment]
    """Ranks of `data` that hold different experts."""
    expert_data: dist.ProcessGroup = None  # type: ignore[assignment]
    """Ranks of `data` that hold the same experts."""
    mesh: DeviceMesh = None  # type: ignore[assignment]
    """From parallel_groups(), with the dimensions "pipeline", "data" and "tensor"."""

    def __post_init__(self) -> None:
        given = {axis: vars(self)[axis] for axis in _AXES}
        groups = {a: _as_group(a, g) for a, g in given.items() if g is not None or a == "data"}
        vars(self).update(groups)
        _check_axes({axis: set(dist.get_process_group_ranks(g)) for axis, g in groups.items()})
        if not _positions.get(self.data, ModelPosition()).splits_model:
            _positions[self.data] = dataclasses.replace(position_in(self, None), expert=(0, 1))


def _check_axes(ranks: dict[str, set[int]]) -> None:
    crossing = [*itertools.combinations(_AXES[:3], 2), _AXES[3:]]
    for one, other in crossing:
        if len(shared := ranks.get(one, set()) & ranks.get(other, set())) > 1:
            raise ValueError(
                f"gradbuf: the {one} and {other} groups both have ranks {sorted(shared)}, and may "
                "share only this one."
            )
    experts, copies = (ranks.get(axis, set()) for axis in _AXES[3:])
    if (experts or copies) and not (
        experts | copies <= ranks["data"] and len(experts) * len(copies) == len(ranks["data"])
    ):
        raise ValueError(
            "gradbuf: give both expert and expert_data. They must lie within data, and their "
            "sizes must multiply to its size."
        )


@dataclass(frozen=True)
class ModelPosition:
    """Where a rank is in a model that is split across ranks: (rank, size) along each axis."""

    pipeline: tuple[int, int] = (0, 1)
    tensor: tuple[int, int] = (0, 1)
    expert: tuple[int, int] = (0, 1)
    other_parts: tuple[dist.ProcessGroup, ...] | None = None
    """The groups that lead to the rest of the model. None unless the user has described them."""
    inferred: bool = False
    """Whether a mesh has described them in the user's place, and so may have left some out."""

    @property
    def parts(self) -> int:
        """How many data groups the model is split across."""
        return self.pipeline[1] * self.tensor[1]

    @property
    def splits_model(self) -> bool:
        return self.parts > 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"other_parts": None}

    def __deepcopy__(self, memo: object) -> ModelPosition:
        return self


# By data group, so that a wrapper that is given that group alone knows of the rest of its model.
_positions: MutableMapping[dist.ProcessGroup, ModelPosition] = weakref.WeakKeyDictionary()


def position_in(groups: ParallelGroups | None, data: dist.ProcessGroup | None) -> ModelPosition:
    if groups is None:
        return ModelPosition() if data is None else _positions.get(data, ModelPosition())
    axes = (groups.pipeline, groups.tensor, groups.expert)
    pipeline, tensor, expert = ((0, 1) if g is None else (g.rank(), g.size()) for g in axes)
    others = tuple(group for group in axes[:2] if group is not None and group.size() > 1)
    return ModelPosition(pipeline, tensor, expert, others)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _data_size(sizes: dict[str, int | None], world: int) -> int:
    for name, size in sizes.items():
        if not (type(size) is int and size > 0) and not (name == "data" and size is None):
            raise ValueError(f"gradbuf: the {name} size must be a positive integer, not {size!r}.")
    tensor, pipeline, expert = (sizes[name] or 1 for name in ("tensor", "pipeline", "expert"))
    remaining, given = world, f"the {world} ranks"
    for name, size in (("tensor", tensor), ("pipeline", pipeline)):
        if remaining % size:
            raise ValueError(
                f"gradbuf: {name}={size} does not divide {given}. Sizes that fit: "
                f"{_divisors(remaining)}."
            )
        remaining //= size
        given = f"the {remaining} ranks that {name}={size} leaves of {world}" if size > 1 else given
    if sizes["data"] not in (None, remaining):
        fits = [(world // t // p, t, p) for t in _divisors(world) for p in _divisors(world // t)]
        raise ValueError(
            f"gradbuf: data={sizes['data']} x tensor={tensor} x pipeline={pipeline} is not the "
            f"{world} ranks. With these tensor and pipeline sizes, data must be {remaining}. "
            f"Sizes that fit, as (data, tensor, pipeline): {', '.join(map(str, fits[:12]))}"
            f"{' and more' if len(fits) > 12 else ''}."
        )
    if remaining % expert:
        raise ValueError(
            f"gradbuf: expert={expert} does not divide the {remaining} data-parallel ranks. "
            f"Sizes that fit: {_divisors(remaining)}."
        )
    return remaining


def parallel_groups(
    *, data: int | None = None, tensor: int = 1, pipeline: int = 1, expert: int = 1
) -> ParallelGroups:
    """Collective over all ranks. `data` defaults to what is left, and `expert` divides it.

    Neighbouring ranks differ by tensor, then by expert, then by data, then by pipeline stage.
    """
    world = dist.group.WORLD
    if world is None:
        raise RuntimeError(
            "gradbuf: call torch.distributed.init_process_group() before parallel_groups()."
        )
    sizes = {"data": data, "tensor": tensor, "pipeline": pipeline, "expert": expert}
    # First, so that the checks below have one outcome everywhere.
    fingerprint = [f"{name}={size!r}" for name, size in sizes.items()]
    if difference := meet(world, "call parallel_groups()").first_difference(fingerprint):
        raise ValueError(f"gradbuf: the ranks ask for different groups: {difference}.")
    data = _data_size(sizes, world.size())

    names = communicators.backend_names(world).items()
    libraries = (kind for kind, name in names if communicators.abilities(name).waits_on_stream)
    device_type = next(libraries, "cpu")

    def mesh_of(**dims: int) -> DeviceMesh:
        return init_device_mesh(device_type, tuple(dims.values()), mesh_dim_names=tuple(dims))

    mesh = mesh_of(pipeline=pipeline, data=data, tensor=tensor)
    experts = mesh_of(pipeline=pipeline, expert_data=data // expert, expert=expert, tensor=tensor)
    groups = {axis: (mesh if axis in _AXES[:3] else experts).get_group(axis) for axis in _AXES}
    return ParallelGroups(mesh=mesh, **groups)
