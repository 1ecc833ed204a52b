"""What the strategies for Trainer and Fabric have in common. A `plugin` is a precision plugin."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from gradbuf.integrations import _routing
from gradbuf.optim._base import MainGradOptimizer


def register(registry: Any, strategy: type) -> None:
    registry.register("gradbuf", strategy, "DDP with fp32 gradient buffers", override=True)


def bare(optimizer: Optimizer) -> Optimizer:
    """Lightning's wrappers subclass the optimizer's class, but keep what is assigned to them."""
    if isinstance(optimizer, MainGradOptimizer):
        return optimizer._binding._optimizer() or optimizer
    return optimizer


class _Scaler(_routing.FrameworkScaler):
    def unscale_(self, optimizer: Optimizer) -> None:
        super().unscale_(bare(optimizer))


def route_scaler(plugin: Any) -> None:
    scaler = getattr(plugin, "scaler", None)
    if isinstance(scaler, torch.amp.GradScaler) and not isinstance(
        scaler, _routing.FrameworkScaler
    ):
        plugin.scaler = _routing.FrameworkScaler.replacing(scaler)
        # One state, so that whoever holds the original sees the scale change.
        plugin.scaler.__class__, plugin.scaler.__dict__ = _Scaler, vars(scaler)


def params_to_clip(plugin: Any, optimizer: MainGradOptimizer) -> list[torch.Tensor]:
    """Also tells the optimizer the plugin's loss scale, which the limit does not include."""
    route_scaler(plugin)
    if isinstance(getattr(plugin, "scaler", None), _routing.FrameworkScaler):
        plugin.scaler.unscale_(optimizer)
    return list(plugin.main_params(optimizer))
