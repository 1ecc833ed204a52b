"""What the strategies for Trainer and Fabric have in common. A `plugin` is a precision plugin."""

from typing import Any

import torch
from torch.optim import Optimizer

from gradbuf.integrations._routing import FrameworkScaler


class Registered:
    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register("gradbuf", cls, "DDP with fp32 gradient buffers", override=True)


def route_scaler(plugin: Any) -> None:
    scaler = getattr(plugin, "scaler", None)
    if isinstance(scaler, torch.amp.GradScaler) and not isinstance(scaler, FrameworkScaler):
        plugin.scaler = FrameworkScaler.replacing(scaler)
        # One state, so that whoever holds the original sees the scale change.
        plugin.scaler.__dict__ = vars(scaler)


def params_to_clip(plugin: Any, optimizer: Optimizer) -> list[torch.Tensor]:
    """Also tells the optimizer the plugin's loss scale, which the limit does not include."""
    route_scaler(plugin)
    if isinstance(getattr(plugin, "scaler", None), FrameworkScaler):
        plugin.scaler.unscale_(optimizer)
    return list(plugin.main_params(optimizer))
