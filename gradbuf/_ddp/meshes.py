"""Learns from a model's DTensors, and from the mesh that they are on, where the rest of it is."""

import dataclasses
import weakref
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from gradbuf._comm import ModelPosition, meet
from gradbuf._errors import Refusal
from gradbuf._torch import dtensors

_PIPELINE_NAMES = ("pp", "pipeline")
_DESCRIBE = "parallel_groups=gradbuf.ParallelGroups(data=..., tensor=..., pipeline=...)"
# The pipeline groups all of whose ranks have been seen to take their position from a mesh.
_agreed: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def _ranks(of: dist.ProcessGroup | DeviceMesh) -> list[int]:
    if isinstance(of, DeviceMesh):
        return sorted(of.mesh.flatten().tolist())
    return sorted(dist.get_process_group_ranks(of))


def _groups_of(*meshes: DeviceMesh) -> Iterator[dist.ProcessGroup]:
    for mesh in meshes:
        yield from mesh.get_all_groups()


def _pipeline_group(root: DeviceMesh, *others: dist.ProcessGroup) -> dist.ProcessGroup | None:
    """Collective over that group the first time."""
    named = (root.get_group(n) for n in root.mesh_dim_names or () if n.lower() in _PIPELINE_NAMES)
    group = next(named, None)
    if group is None or group.size() == 1 or _ranks(group) in map(_ranks, others):
        return None
    if group not in _agreed:
        # A stage without DTensors would not come to the others' step.
        call = f"wrap a stage with DTensors and device_mesh=, or else all must pass {_DESCRIBE}"
        meet(group, call).first_problem(None)
        _agreed.add(group)
    return group


def _inferred(known: ModelPosition, *groups: dist.ProcessGroup | None) -> ModelPosition:
    pipeline, tensor = ((0, 1) if g is None else (g.rank(), g.size()) for g in groups)
    others = tuple(group for group in groups if group is not None)
    return dataclasses.replace(
        known, pipeline=pipeline, tensor=tensor, other_parts=others, inferred=True
    )


def position_among(
    params: Mapping[str, torch.Tensor],
    known: ModelPosition,
    described: bool,
    data: dist.ProcessGroup | None,
    data_mesh: DeviceMesh | None,
) -> ModelPosition:
    """Completes the `known` position or, if the user has `described` it, checks it."""
    placed = [(name, param) for name, param in params.items() if dtensors.is_dtensor(param)]
    meshes = {name: mesh for name, param in placed if (mesh := dtensors.mesh_of(param)).size() > 1}
    if not placed or data is None:
        return known
    root = None if data_mesh is None else dtensors.root_of(data_mesh)
    if not meshes:
        settled = described or known.splits_model
        pipeline = None if root is None or settled else _pipeline_group(root, data)
        return known if pipeline is None else _inferred(known, pipeline, None)
    distinct = {mesh: name for name, mesh in reversed(meshes.items())}
    first = next(iter(meshes))
    ranks = _ranks(meshes[first])
    for mesh, name in distinct.items():
        if len(shared := set(_ranks(mesh)) & set(_ranks(data))) > 1:
            raise Refusal(
                f"gradbuf: '{name}' is a DTensor on ranks {sorted(shared)}, which are "
                "data-parallel too. Put it on the mesh's tensor dimension alone, as in mesh['tp'], "
                "and wrap the model with device_mesh=mesh['dp']."
            )
        if _ranks(mesh) != ranks:
            raise Refusal(
                f"gradbuf: '{name}' is a DTensor on ranks {_ranks(mesh)}, and '{first}' on ranks "
                f"{ranks}. All must be on the ranks of one tensor group."
            )
    if described or known.splits_model:
        if known.tensor[1] == 1 or _ranks((known.other_parts or ())[-1]) != ranks:
            raise Refusal(
                f"gradbuf: '{first}' is a DTensor on ranks {ranks}, which are not the tensor group "
                f"of the model's ParallelGroups. Pass {_DESCRIBE}, with its mesh as tensor."
            )
        return known
    candidates = _groups_of(*distinct, *([] if root is None else [root]))
    if (tensor := next((g for g in candidates if _ranks(g) == ranks), None)) is None:
        raise Refusal(
            f"gradbuf: '{first}' is a DTensor on a mesh of several dimensions. Pass {_DESCRIBE}, "
            f"with a group of ranks {ranks} as tensor."
        )
    pipeline = None if root is None else _pipeline_group(root, data, tensor)
    return _inferred(known, pipeline, tensor)
