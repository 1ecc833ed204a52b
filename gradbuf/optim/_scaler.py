"""An optimizer's `.scaler`: its loss scale behind the methods of torch's GradScaler."""

import weakref
from typing import Any

import torch

from gradbuf import _torch
from gradbuf.optim import _scalings
from gradbuf.optim._gradients import StepGradients
from gradbuf.optim._loss_scale import ScaleState


class Scaler:
    def __init__(self, gradients: StepGradients) -> None:
        self._scale = gradients.scale
        self._gradients: weakref.ref[StepGradients] | None = weakref.ref(gradients)

    def __getstate__(self) -> dict[str, Any]:
        scale = self._scale
        return {"_setting": scale.setting, "_enabled": scale.enabled, "_state": scale.values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._scale, self._gradients = ScaleState(state["_setting"]), None
        self._scale.values = state["_state"]

    def is_enabled(self) -> bool:
        return self._scale.enabled

    def get_scale(self) -> float:
        """On a GPU, waits for the last step."""
        return float(self._scale.values[0])

    def scale(self, outputs: Any) -> Any:
        """Multiplies a tensor, or each in a container, by the scale."""
        outputs = self._scale.apply(outputs)
        self._record(outputs)
        return outputs

    @_torch.disable_dynamo
    def _record(self, outputs: Any) -> None:
        gradients = self._gradients() if self._gradients else None
        engines = gradients.binding.find() if gradients else []
        _scalings.record(self._scale, engines, outputs, by_user=True)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Unscales the gradients now, so that you can read or clip them. All ranks call it."""
        if self._scale.enabled:
            self._gradients_of(optimizer).unscale()

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """The same as optimizer.step(), which unscales, skips and adjusts the scale by itself."""
        if self._scale.enabled:
            self._gradients_of(optimizer)
        return optimizer.step(*args, **kwargs)

    def update(self) -> None:
        """Has nothing left to do; it is here for loops that were written for GradScaler."""

    def _gradients_of(self, optimizer: torch.optim.Optimizer) -> StepGradients:
        gradients = self._gradients() if self._gradients else None
        if gradients is None or gradients.binding.optimizer is not optimizer:
            raise ValueError(
                f"gradbuf: this scaler belongs to another optimizer than the "
                f"{type(optimizer).__name__} it was given. Use each optimizer's own .scaler."
            )
        return gradients
