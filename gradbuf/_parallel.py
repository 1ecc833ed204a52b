"""Splits the world into data-, tensor-, pipeline- and expert-parallel groups."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch.distributed as dist

from gradbuf import _channel, _communicators

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True, kw_only=True, eq=False)
class ParallelGroups:
    """This rank's process groups, made by parallel_groups()."""

    mesh: DeviceMesh
    """Its dimensions are "pipeline", "data" and "tensor"."""
    data: dist.ProcessGroup
    tensor: dist.ProcessGroup
    pipeline: dist.ProcessGroup
    expert: dist.ProcessGroup
    """Ranks of `data` that hold different experts."""
    expert_data: dist.ProcessGroup
    """Ranks of `data` that hold the same experts."""


@dataclass(frozen=True)
class Place:
    """Where a rank is in a model that is split across ranks: (rank, size) along each axis."""

    pipeline: tuple[int, int] = (0, 1)
    tensor: tuple[int, int] = (0, 1)
    expert: tuple[int, int] = (0, 1)

    @property
    def splits_model(self) -> bool:
        """Whether the data group lacks part of the model."""
        return self.pipeline[1] * self.tensor[1] > 1


# By data group, so that a wrapper that is given that group alone knows of the rest of its model.
_places: weakref.WeakKeyDictionary[dist.ProcessGroup, Place] = weakref.WeakKeyDictionary()


def place_in(groups: ParallelGroups | None, data: dist.ProcessGroup | None) -> Place:
    if groups is None:
        return Place() if data is None else _places.get(data, Place())
    return Place(*((g.rank(), g.size()) for g in (groups.pipeline, groups.tensor, groups.expert)))


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _data_size(sizes: dict[str, int | None], world: int) -> int:
    for name, size in sizes.items():
        if not (type(size) is int and size > 0) and not (name == "data" and size is None):
            raise ValueError(f"gradbuf: the {name} size must be a positive integer, not {size!r}.")
    tensor, pipeline, expert = (sizes[name] or 1 for name in ("tensor", "pipeline", "expert"))
    left, given = world, f"the {world} ranks"
    for name, size in (("tensor", tensor), ("pipeline", pipeline)):
        if left % size:
            raise ValueError(
                f"gradbuf: {name}={size} does not divide {given}. Sizes that fit: "
                f"{_divisors(left)}."
            )
        left //= size
        given = f"the {left} ranks that {name}={size} leaves of {world}" if size > 1 else given
    if sizes["data"] not in (None, left):
        fits = [(world // t // p, t, p) for t in _divisors(world) for p in _divisors(world // t)]
        raise ValueError(
            f"gradbuf: data={sizes['data']} x tensor={tensor} x pipeline={pipeline} is not the "
            f"{world} ranks. With these tensor and pipeline sizes, data must be {left}. Sizes that "
            f"fit, as (data, tensor, pipeline): {', '.join(map(str, fits[:12]))}"
            f"{' and more' if len(fits) > 12 else ''}."
        )
    if left % expert:
        raise ValueError(
            f"gradbuf: expert={expert} does not divide the {left} data-parallel ranks. Sizes that "
            f"fit: {_divisors(left)}."
        )
    return left


def parallel_groups(
    *, data: int | None = None, tensor: int = 1, pipeline: int = 1, expert: int = 1
) -> ParallelGroups:
    """Collective over all ranks. `data` defaults to what is left, and `expert` divides it.

    Neighbouring ranks differ by tensor, then by expert, then by data, then by pipeline stage.
    """
    from torch.distributed.device_mesh import init_device_mesh

    world = dist.group.WORLD
    if world is None:
        raise RuntimeError(
            "gradbuf: call torch.distributed.init_process_group() before parallel_groups()."
        )
    sizes = {"data": data, "tensor": tensor, "pipeline": pipeline, "expert": expert}
    # First, so that the checks below have one outcome everywhere.
    facts = [f"{name}={size!r}" for name, size in sizes.items()]
    if difference := _channel.meet(world, "call parallel_groups()").first_difference(facts):
        raise ValueError(f"gradbuf: the ranks ask for different groups: {difference}.")
    data = _data_size(sizes, world.size())

    names = _communicators.backend_names(world).items()
    libraries = (kind for kind, name in names if _communicators.abilities(name).waits_on_stream)
    device_type = next(libraries, "cpu")
    mesh = init_device_mesh(
        device_type, (pipeline, data, tensor), mesh_dim_names=("pipeline", "data", "tensor")
    )
    experts = init_device_mesh(
        device_type,
        (pipeline, data // expert, expert, tensor),
        mesh_dim_names=("pipeline", "expert_data", "expert", "tensor"),
    )
    groups = ParallelGroups(
        mesh=mesh,
        data=mesh.get_group("data"),
        tensor=mesh.get_group("tensor"),
        pipeline=mesh.get_group("pipeline"),
        expert=experts.get_group("expert"),
        expert_data=experts.get_group("expert_data"),
    )
    if (place := place_in(groups, None)).splits_model:
        _places[groups.data] = Place(place.pipeline, place.tensor)
    return groups
