"""The internals of torch's DTensors and device meshes."""

import dataclasses
import math
import re
import sys
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh


def is_dtensor(value: object) -> bool:
    # Importing the package takes a second, and a program that has a DTensor has done so.
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_of(tensor: Any) -> torch.Tensor:
    """A DTensor's own local tensor, with no view or graph between. Any other tensor as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def set_local(dtensor: Any, local: torch.Tensor) -> None:
    dtensor._local_tensor = local


def mesh_of(dtensor: Any) -> DeviceMesh:
    return dtensor.device_mesh


def placements_of(dtensor: Any) -> tuple[Any, ...]:
    return dtensor.placements


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._get_root_mesh()


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _splits(tensor: Any) -> list[tuple[Any, int, int]]:
    """For each dimension of its mesh that splits it: the placement, this rank's index, the size."""
    if not is_dtensor(tensor):
        return []
    mesh = tensor.device_mesh
    dims = zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True)
    return [dim for dim in dims if dim[2] > 1 and not dim[0].is_replicate()]


def parts_of(tensor: torch.Tensor) -> int:
    """How many different shards it has. 1 for a plain tensor."""
    return math.prod(size for _, _, size in _splits(tensor))


def splitting_groups(dtensor: Any) -> list[torch.distributed.ProcessGroup]:
    """A sum over each in turn reaches every shard once."""
    dims = enumerate(dtensor.placements)
    return [dtensor.device_mesh.get_group(dim) for dim, kind in dims if not kind.is_replicate()]


def describe_part(tensor: torch.Tensor) -> str:
    """Equal only for the same shard of the same split. It has no dot, comma or @."""
    return "x".join(
        f"{index}of{size}by{placement.dim % tensor.dim()}"
        + (f"in{placement.split_factor}" if hasattr(placement, "split_factor") else "")
        for placement, index, size in _splits(tensor)
    )


def has_shards_or_copies(dtensor: Any) -> bool:
    """False for pending sums, and for kinds of placement that gradbuf does not know."""
    return all(p.is_replicate() or hasattr(p, "_split_tensor") for p in dtensor.placements)


def is_first_copy(dtensor: Any) -> bool:
    """True on one of the ranks of its mesh that hold the same shard."""
    dims = zip(dtensor.placements, dtensor.device_mesh.get_coordinate(), strict=True)
    return all(index == 0 for placement, index in dims if placement.is_replicate())


def indices_of_shard(dtensor: torch.Tensor) -> list[torch.Tensor]:
    """For each dimension, the indices in the whole that this rank has, in its own order."""
    return _indices(dtensor.shape, _splits(dtensor))


def indices_of_part(shape: torch.Size, part: str) -> list[torch.Tensor]:
    """As indices_of_shard(), on the rank for which describe_part() gave this text."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    splits: list[tuple[Any, int, int]] = []
    for index, size, dim, factor in re.findall(r"(\d+)of(\d+)by(\d+)(?:in(\d+))?", part):
        kind = _StridedShard(int(dim), split_factor=int(factor)) if factor else Shard(int(dim))
        splits.append((kind, int(index), int(size)))
    return _indices(shape, splits)


def _indices(shape: torch.Size, splits: list[tuple[Any, int, int]]) -> list[torch.Tensor]:
    ndim = len(shape)
    indices = [torch.arange(size, device="cpu") for size in shape]
    for placement, index, size in splits:
        dim = placement.dim % ndim
        along = indices[dim].view([len(indices[dim]) if d == dim else 1 for d in range(ndim)])
        indices[dim] = placement._split_tensor(along, size, with_padding=False)[0][index].flatten()
    return indices


def placed_like(local: torch.Tensor, like: Any) -> Any:
    """A DTensor whose local tensor is this very object. Not collective."""
    spec = like._spec
    if local.dtype != like.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    with torch.inference_mode(local.is_inference()):
        return sys.modules["torch.distributed.tensor"].DTensor(local, spec, requires_grad=False)


def replicated_beside(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """On the mesh of `like`. Not collective."""
    package, mesh = sys.modules["torch.distributed.tensor"], like.device_mesh
    return package.DTensor.from_local(whole, mesh, [package.Replicate()] * mesh.ndim)


def is_placed_like(dtensor: Any, like: Any) -> bool:
    return dtensor.placements == like.placements and dtensor.device_mesh == like.device_mesh


def shard_like(dtensor: Any, like: Any) -> torch.Tensor:
    """Its plain local tensor under the placements of `like`. Collective if it has others."""
    if not is_placed_like(dtensor, like):
        dtensor = dtensor.redistribute(like.device_mesh, like.placements)
    return arrived_local_of(dtensor)


def arrived_local_of(dtensor: Any) -> torch.Tensor:
    """As local_of(), once any collective that makes it is ordered before this stream."""
    local = dtensor._local_tensor
    pending = sys.modules["torch.distributed._functional_collectives"].AsyncCollectiveTensor
    return local.wait() if isinstance(local, pending) else local
