"""Whether load_state_dict() would run code whose effects are not known."""

import torch
from torch import nn
from torch.nn.modules import batchnorm, instancenorm

# These only fill in or refuse entries that are missing or unexpected.
_COPYING = [
    kind._load_from_state_dict
    for kind in (nn.Module, batchnorm._NormBase, instancenorm._InstanceNorm)
]
# Its hook puts back the prefix that its state_dict() has left out.
_RENAMING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"


def only_copies(module: nn.Module) -> bool:
    """Whether it loads by copying into its tensors, and does no more. Its children may do more."""
    methods = (module._load_from_state_dict, module.load_state_dict, module.set_extra_state)
    own, public, extra = (getattr(method, "__func__", None) for method in methods)
    hooks = module._load_state_dict_pre_hooks.values()
    return (
        own in _COPYING
        and public is nn.Module.load_state_dict
        and extra is nn.Module.set_extra_state
        and all(getattr(hook, "__module__", None) == _RENAMING for hook in hooks)
        and not module._load_state_dict_post_hooks
    )


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    kinds = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    return any(getattr(optimizer, kind, None) for kind in kinds)
