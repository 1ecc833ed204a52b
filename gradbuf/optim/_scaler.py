"""The loss scale. It lives on the device, so that changing it never makes the host wait."""

from __future__ import annotations

import math
import numbers
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gradbuf._engine.engine import Engine
from gradbuf.kernels.step_kernels import upload
from gradbuf.optim import _scalings

if TYPE_CHECKING:
    from gradbuf.optim._base import MainGradOptimizer

_LARGEST = torch.finfo(torch.float32).max


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"gradbuf: {name} must be a positive number, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class DynamicLossScale:
    """Each overflow spends one of `hysteresis` credits, and the last and all after it back off.

    `growth_interval` clean steps in a row grow the scale and restore the credits.
    """

    initial: float = 2.0**16
    minimum: float = 1.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 1000
    hysteresis: int = 2

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_positive(f"the loss scale's {name}", value)
        if not self.minimum <= self.initial <= _LARGEST:
            raise ValueError(
                f"gradbuf: the initial loss scale ({self.initial}) must be finite and not below "
                f"the minimum ({self.minimum})."
            )
        if not self.backoff_factor < 1 < self.growth_factor < math.inf:
            raise ValueError(
                f"gradbuf: backoff_factor ({self.backoff_factor}) must be below 1 and "
                f"growth_factor ({self.growth_factor}) above."
            )


LossScale = float | Literal["dynamic"] | DynamicLossScale | None


class Scaler:
    def __init__(self, setting: LossScale) -> None:
        self._setting = DynamicLossScale() if setting == "dynamic" else setting
        self._enabled = setting is not None
        start: list[float] = [1, 0, 0]
        if isinstance(self._setting, DynamicLossScale):
            start = [self._setting.initial, 0, self._setting.hysteresis]
        elif isinstance(setting, numbers.Real) and 0 < float(setting) <= _LARGEST:
            start[0] = float(setting)
        elif setting is not None:
            raise ValueError(
                "gradbuf: loss_scale must be None, a positive number, 'dynamic' or a "
                f"DynamicLossScale, not {setting!r}."
            )
        # The scale, the clean steps in a row, and the credits. Replaced, never changed in place: a
        # graph may have saved the scale.
        self._state = torch.tensor(start, dtype=torch.float64, device="cpu")
        self._optimizer: weakref.ref[MainGradOptimizer] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_optimizer": None}

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        """On a GPU, waits for the last step."""
        return float(self._state[0])

    def scale(self, outputs: Any) -> Any:
        """Multiplies a tensor, or each in a container, by the scale."""
        return self._scale(outputs, by_user=True)

    def _scale_for_host(self, loss: torch.Tensor) -> torch.Tensor:
        if _scalings.take_pending(self, self._wrappers()):
            raise RuntimeError(
                "gradbuf: the loss would be scaled twice, since the framework's backward applies "
                "the optimizer's loss_scale. Leave scale_loss() out."
            )
        return self._scale(loss, by_user=False)

    def _scale(self, outputs: Any, by_user: bool) -> Any:
        if self._enabled:
            outputs = tree_map_only(torch.Tensor, lambda t: t * self._scale_on(t.device), outputs)
        _scalings.record(self, self._wrappers(), tree_leaves(outputs), by_user)
        return outputs

    @torch._disable_dynamo
    def _wrappers(self) -> list[Engine]:
        optimizer = None if self._optimizer is None else self._optimizer()
        return [] if optimizer is None else optimizer._binding.current_engines()

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Unscales the gradients now, so that you can read or clip them. All ranks call it."""
        if self._enabled:
            self._own(optimizer)._unscale_now()

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """The same as optimizer.step(), which unscales, skips and adjusts the scale by itself."""
        return (self._own(optimizer) if self._enabled else optimizer).step(*args, **kwargs)

    def update(self) -> None:
        """Has nothing left to do; it is here for loops that were written for GradScaler."""

    def _own(self, optimizer: torch.optim.Optimizer) -> MainGradOptimizer:
        own = self._optimizer and self._optimizer()
        if own is None or own is not optimizer:
            raise ValueError(
                f"gradbuf: this scaler belongs to another optimizer than the "
                f"{type(optimizer).__name__} it was given. Use each optimizer's own .scaler."
            )
        return own

    def _scale_on(self, device: torch.device) -> torch.Tensor:
        if self._state.is_cpu and device.type != "cpu":
            self._state = upload(self._state.tolist(), torch.float64, device)
        return self._state[0].to(device, torch.float32)

    @property
    def _is_dynamic(self) -> bool:
        return isinstance(self._setting, DynamicLossScale)

    def _always_equals(self, other: Scaler) -> bool:
        constant = not (self._is_dynamic or other._is_dynamic)
        return other is self or (constant and (self._setting or 1) == (other._setting or 1))

    def _update(self, overflowed: torch.Tensor, stepped: torch.Tensor) -> None:
        """Both are false for a step that was aborted."""
        policy = self._setting
        if not isinstance(policy, DynamicLossScale):
            return
        scale, clean, credits = self._state.to(overflowed.device)
        credits = credits - overflowed.double()
        clean = torch.where(overflowed, 0, clean + stepped)
        grows = clean >= policy.growth_interval
        grown = scale * policy.growth_factor
        reduced = (scale * policy.backoff_factor).clamp(min=policy.minimum)
        scale = torch.where(overflowed & (credits <= 0), reduced, scale)
        self._state = torch.stack(
            [
                torch.where(grows & (grown <= _LARGEST), grown, scale),
                torch.where(grows, 0, clean),
                torch.where(grows, policy.hysteresis, credits),
            ]
        )

    def _saved(self) -> dict[str, float] | None:
        if not self._is_dynamic:
            return None
        return dict(zip(("scale", "clean_steps", "credits"), self._state.tolist(), strict=True))

    def _restore(self, saved: dict[str, float] | None) -> None:
        """A constant scale is a setting, not state."""
        if saved is not None and self._is_dynamic:
            values = [saved["scale"], saved["clean_steps"], saved["credits"]]
            self._state = torch.tensor(values, dtype=torch.float64, device="cpu")
