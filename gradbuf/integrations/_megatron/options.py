"""Refuses the options of Megatron Core that gradbuf cannot honour."""

import dataclasses
from typing import Any

from torch import nn

from gradbuf._buffers import Entry

_HONOURED = {
    *("overlap_grad_reduce", "overlap_param_gather", "align_param_gather"),
    *("use_distributed_optimizer", "bucket_size", "pad_buckets_for_high_nccl_busbw"),
    *("grad_reduce_in_fp32", "check_for_nan_in_grad", "check_for_large_grads"),
}
# What these ask for is always so, or has been turned into another option by now.
_SATISFIED = {
    *("average_in_collective", "reduce_scatter_with_fp32_accumulation", "grad_buffer_offload"),
    *("param_name_patterns_for_fp32_local_accumulation", "num_buckets", "_bucket_size_resolved"),
}
# Parts of the names of options that act only together with one that is refused.
_DEPENDENT = (
    *("fsdp", "sharding_strategy", "gtp_remat", "symmetric_registration", "overlap_outer"),
    *("gradient_reduce_div_fusion", "communication_unit_size", "preserve_fp32_weights"),
    "keep_fp8_transpose_cache",
)
_FSDP = ("use_megatron_fsdp", "use_custom_fsdp")

# The model's options, each with its harmless value.
_MODEL = {
    "cuda_graph_impl": "none",
    "enable_cuda_graph": False,
    "external_cuda_graph": False,
    "delay_wgrad_compute": False,
    "gtp_weight_remat_size": 1,
    "expert_gtp_weight_remat_size": 1,
    "moe_virtual_expert_load_balance": False,
}
# These finish a gradient after its parameter's hook has run, and so after its bucket's launch.
_MODEL_UNDER_OVERLAP = (
    *("defer_embedding_wgrad_compute", "overlap_moe_expert_parallel_comm"),
    "overlap_dispatch_backward_with_experts_wgrad",
)


def _refusal(option: str, value: object, condition: str = "") -> ValueError:
    return ValueError(
        f"gradbuf: {option}={value!r} is not supported{condition}. Switch it off, or use Megatron "
        "Core's own wrapper."
    )


def _check_ddp_config(ddp_config: Any) -> None:
    """An option that a later release adds is refused too, unless it has its default."""
    for field in dataclasses.fields(ddp_config):
        name, value = field.name, getattr(ddp_config, field.name)
        dependent = name not in _FSDP and any(part in name for part in _DEPENDENT)
        if name in _HONOURED or name in _SATISFIED or dependent:
            continue
        usual = (None, 1) if name.endswith("optimizer_instances") else (field.default,)
        if value not in usual and field.default is not dataclasses.MISSING:
            raise _refusal(name, value)
    if ddp_config.overlap_param_gather and not ddp_config.use_distributed_optimizer:
        raise _refusal("overlap_param_gather", True, " without use_distributed_optimizer")
    size = ddp_config.bucket_size
    if size is not None and not (isinstance(size, int) and size > 0):
        raise ValueError(
            f"gradbuf: bucket_size must be a positive count of elements, not {size!r}."
        )


def check(config: Any, ddp_config: Any, module: nn.Module) -> None:
    _check_ddp_config(ddp_config)
    for name, harmless in _MODEL.items():
        if (value := getattr(config, name, None)) not in (None, harmless):
            raise _refusal(name, value)
    for name in _MODEL_UNDER_OVERLAP if ddp_config.overlap_grad_reduce else ():
        if getattr(config, name, False):
            raise _refusal(name, True, " with overlap_grad_reduce")
    for name, param in module.named_parameters():
        if ddp_config.overlap_grad_reduce:
            Entry(name, param, direct=True, outer=param).check_gradient_comes_in_time()
        if getattr(param, "is_managed_by_layer_wise_optimizer", False):
            raise _refusal("is_managed_by_layer_wise_optimizer", True, f", which '{name}' has")
