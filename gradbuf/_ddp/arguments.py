"""Checks and resolves the constructor arguments that come from torch's DistributedDataParallel."""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from gradbuf._buffers import Selection, all_names, expert_names, names_of
from gradbuf._comm import ParallelGroups
from gradbuf._errors import Refusal, as_flag
from gradbuf.kernels.grad_kernel import DTYPES

_Device = int | str | torch.device


def resolve_group(
    group: dist.ProcessGroup | None, mesh: DeviceMesh | None, groups: ParallelGroups | None
) -> dist.ProcessGroup | None:
    if groups is not None:
        if not isinstance(groups, ParallelGroups):
            raise TypeError(
                f"gradbuf: parallel_groups takes a gradbuf.ParallelGroups, not {groups!r}."
            )
        if mesh is not None or group not in (None, groups.data):
            raise Refusal("gradbuf: parallel_groups replaces process_group and device_mesh.")
        return groups.data
    if mesh is not None:
        if group is not None:
            raise Refusal("gradbuf: pass process_group or device_mesh, not both.")
        if mesh.ndim != 1:
            raise Refusal(
                f"gradbuf: device_mesh has {mesh.ndim} dimensions. Pass its data-parallel one, "
                "as in mesh['dp']."
            )
        return mesh.get_group()
    if group is not None:
        if not isinstance(group, dist.ProcessGroup):
            raise Refusal(f"gradbuf: this rank is not a member of process_group ({group!r}).")
        return group
    if dist.is_initialized():
        return dist.group.WORLD
    # Each process would otherwise train alone, and nothing would look wrong.
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise RuntimeError(
            f"gradbuf: WORLD_SIZE is {os.environ['WORLD_SIZE']} but there is no process group. "
            "Call torch.distributed.init_process_group() before wrapping."
        )
    return None


def check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"gradbuf: module must be a torch.nn.Module, not {type(module).__name__}.")
    for name, child in module.named_modules():
        if isinstance(child, nn.parallel.DistributedDataParallel):
            raise Refusal(
                f"gradbuf: {repr(name) if name else 'the module'} is a DistributedDataParallel "
                "already. Wrap each parameter once; the model is in its .module."
            )


def check_supported(module: object, mixed_precision: object, lazy_bucket_allocation: bool) -> None:
    check_module(module)
    if mixed_precision is not None:
        raise Refusal(
            "gradbuf: mixed_precision is not supported. Use torch.autocast, or convert the model "
            "to bfloat16: gradients are summed in fp32 either way."
        )
    if as_flag("lazy_bucket_allocation", lazy_bucket_allocation):
        raise Refusal(
            "gradbuf: lazy_bucket_allocation is not supported. To free the buffer between steps, "
            "call release_grad_buffer()."
        )


def check_no_direct_writers(module: nn.Module, declared: set[str], ignored: set[str]) -> None:
    marked = {
        n for n, param in module.named_parameters() if hasattr(param, "grad_added_to_main_grad")
    }
    if writers := (declared | marked) - ignored:
        raise Refusal(
            f"gradbuf: the layer of '{min(writers)}' adds into main_grad, which shard_grads=True "
            "does not keep. Build the layer without fused gradient accumulation, or leave out "
            "shard_grads."
        )


def check_wire_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in DTYPES:
        raise Refusal(
            f"gradbuf: wire_dtype must be torch.float32, bfloat16 or float16, not {dtype!r}."
        )
    return dtype


def ignored_names(module: nn.Module, selection: Selection) -> set[str]:
    # torch spells a parameter of the root module both 'weight' and '.weight'.
    marked = {name.lstrip(".") for name in getattr(module, "_ddp_params_and_buffers_to_ignore", ())}
    by_torch = names_of(module, marked & all_names(module), "")
    return by_torch | names_of(module, selection, "ignored_params")


def resolve_experts(
    module: nn.Module,
    selection: Selection,
    ignored: set[str],
    groups: ParallelGroups | None,
    data: dist.ProcessGroup | None,
) -> set[str]:
    """Returns the names of the tensors that need a group of their own."""
    names = expert_names(module, selection) - ignored
    if not names or data is None or data.size() == 1:
        return set()
    if groups is None:
        raise Refusal(
            f"gradbuf: '{min(names)}' is an expert parameter, so the wrapper must know which ranks "
            "hold the same experts. Pass parallel_groups=gradbuf.parallel_groups(expert=...)."
        )
    if groups.expert is None or groups.expert.size() == 1:
        return set()
    if all(name in names | ignored for name, _ in module.named_parameters()):
        raise Refusal(
            "gradbuf: every parameter is an expert's. Wrap the model with its router, or wrap the "
            "experts alone with process_group=groups.expert_data and no expert marks."
        )
    return names


def _index(device: _Device, model: torch.device, argument: str) -> int:
    named = torch.device(model.type, device) if isinstance(device, int) else torch.device(device)
    if model.type == "cpu" or named.type != model.type:
        raise Refusal(
            f"gradbuf: {argument} names {device!r}, but the model is on {model}. Leave it out, or "
            "move the model first."
        )
    return torch.accelerator.current_device_index() if named.index is None else named.index


def resolve_devices(
    device_ids: Sequence[_Device] | None, output_device: _Device | None, model: torch.device
) -> tuple[list[int] | None, int | None]:
    if not device_ids:
        return None, None
    indices = [_index(device, model, "device_ids") for device in device_ids]
    if indices != [model.index]:
        raise Refusal(f"gradbuf: device_ids is {indices}, but the model is on {model} alone.")
    if output_device is None:
        return indices, indices[0]
    return indices, _index(output_device, model, "output_device")
