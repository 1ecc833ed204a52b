"""Chooses the dtype in which Megatron Core's gradients travel."""

from typing import Any

import torch
from torch import nn


def dtype_for(ddp_config: Any, module: nn.Module) -> torch.dtype:
    """As many bytes as Core would send, unless that would narrow an fp32 parameter's gradient.

    Each engine still sends fp32 if its own ranks are placed so that this would save nothing.
    """
    dtypes = {param.dtype for param in module.parameters() if param.requires_grad}
    narrow = dtypes in ({torch.bfloat16}, {torch.float16})
    patterns = getattr(ddp_config, "param_name_patterns_for_fp32_local_accumulation", ())
    in_fp32 = ddp_config.grad_reduce_in_fp32 or patterns
    return dtypes.pop() if narrow and not in_fp32 else torch.float32
