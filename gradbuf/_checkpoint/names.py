"""Names that do not depend on how a model is wrapped or compiled."""

from typing import Any

import torch
from torch import nn

from gradbuf.optim import AdamW
from gradbuf.optim._interface import gradients_of

_CHECKPOINTED = "_checkpoint_wrapped_module"


def plain_name(root: nn.Module, key: str) -> str:
    parts = []
    module: nn.Module | None = root
    for part in key.split("."):
        wraps = part == "module" and isinstance(module, nn.parallel.DistributedDataParallel)
        if not wraps and part not in ("_orig_mod", _CHECKPOINTED):
            parts.append(part)
        # Activation checkpointing leaves its own name out of state_dict() keys.
        while (
            module is not None and part not in module._modules and _CHECKPOINTED in module._modules
        ):
            module = module._modules[_CHECKPOINTED]
        module = None if module is None else module._modules.get(part)
    return ".".join(parts)


def module_versions(model: nn.Module, state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A state_dict()'s live metadata by plain name. A module's entry replaces its wrapper's."""
    return {plain_name(model, key): value for key, value in getattr(state, "_metadata", {}).items()}


def names_by_group(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[list[str]]:
    names = {id(param): plain_name(model, name) for name, param in model.named_parameters()}
    for number, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if id(param) not in names:
                raise ValueError(
                    f"the optimizer's group {number} has a parameter of shape {tuple(param.shape)} "
                    "that is not in the model. For several models, pass a torch.nn.ModuleDict"
                )
    return [[names[id(param)] for param in group["params"]] for group in optimizer.param_groups]


def algorithms(optimizer: torch.optim.Optimizer) -> list[str]:
    """For each group, the name of the class that gives its state a meaning."""

    def name(owner: torch.optim.Optimizer) -> str:
        classes = type(owner).__mro__
        stock = (c for c in classes if c is AdamW or c.__module__.startswith("torch.optim."))
        nearest = next(stock, torch.optim.Optimizer)
        return (type(owner) if nearest is torch.optim.Optimizer else nearest).__name__

    ours, numbers = gradients_of(optimizer), range(len(optimizer.param_groups))
    return [name(ours.binding.owner_of_group(n) if ours else optimizer) for n in numbers]
