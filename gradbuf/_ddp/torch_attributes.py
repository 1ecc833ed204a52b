"""The public attributes of torch's wrapper that gradbuf has no use for. Programs read them."""

from collections.abc import Callable
from typing import Any

import torch


def _named_buffers(wrapper: Any) -> dict[str, torch.Tensor]:
    named = wrapper.module.named_buffers()
    return {name: buffer for name, buffer in named if name not in wrapper.parameters_to_ignore}


# Each with its value, unless an argument of the constructor has given another.
TORCH_ATTRIBUTES: dict[str, Callable[[Any], object]] = {
    "batched_grad_copy": lambda _: False,
    "broadcast_bucket_size": lambda _: 250 * 2**20,
    "bucket_bytes_cap_default": lambda _: True,
    "bucket_bytes_cap_list": lambda _: [],
    "device_mesh": lambda _: None,
    "is_multi_device_module": lambda _: False,
    "lazy_bucket_allocation": lambda _: False,
    "logger": lambda _: None,
    "mixed_precision": lambda _: None,
    "modules_buffers": lambda wrapper: list(_named_buffers(wrapper).values()),
    "named_module_buffers": _named_buffers,
    "skip_all_reduce_unused_params": lambda _: False,
}
