"""The loss scale. It lives on the device, so that changing it never makes the host wait."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Literal

import torch

from gradbuf._errors import check_positive
from gradbuf._torch import tree_map_only
from gradbuf.kernels.decision_reference import Outcome
from gradbuf.kernels.uploads import upload

_LARGEST = torch.finfo(torch.float32).max
_SAVED_KEYS = ("scale", "clean_steps", "credits")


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
_DEFAULT = DynamicLossScale()


class ScaleState:
    def __init__(self, setting: LossScale) -> None:
        self.setting = _DEFAULT if setting == "dynamic" else setting
        self.enabled = setting is not None
        self.dynamic = isinstance(self.setting, DynamicLossScale)
        start: list[float] = [1, 0, 0]
        if isinstance(self.setting, DynamicLossScale):
            start = [self.setting.initial, 0, self.setting.hysteresis]
        elif isinstance(setting, numbers.Real) and 0 < float(setting) <= _LARGEST:
            start[0] = float(setting)
        elif setting is not None:
            raise ValueError(
                "gradbuf: loss_scale must be None, a positive number, 'dynamic' or a "
                f"DynamicLossScale, not {setting!r}."
            )
        # The scale, the clean steps in a row, and the credits. Replaced, never changed in place: a
        # graph may have saved the scale.
        self.values = torch.tensor(start, dtype=torch.float64, device="cpu")

    def state_on(self, device: torch.device) -> torch.Tensor:
        if self.values.is_cpu and device.type != "cpu":
            self.values = upload(self.values.tolist(), torch.float64, device)
        return self.values.to(device)

    def apply(self, outputs: Any) -> Any:
        if not self.enabled:
            return outputs
        return tree_map_only(
            torch.Tensor, lambda t: t * self.state_on(t.device)[0].float(), outputs
        )

    def always_equals(self, other: "ScaleState") -> bool:
        constant = not (self.dynamic or other.dynamic)
        return other is self or (constant and (self.setting or 1) == (other.setting or 1))

    def rules(self) -> list[float]:
        """From Rule.MINIMUM on. A constant scale ignores what they give."""
        p = self.setting if isinstance(self.setting, DynamicLossScale) else _DEFAULT
        return [p.minimum, p.growth_factor, p.backoff_factor, p.growth_interval, p.hysteresis]

    def update(self, outcome: torch.Tensor) -> None:
        if self.dynamic:
            self.values = outcome[: Outcome.SKIPS]

    def saved(self) -> dict[str, float] | None:
        """A constant scale is a setting, not state."""
        return dict(zip(_SAVED_KEYS, self.values.tolist(), strict=True)) if self.dynamic else None

    def restore(self, saved: dict[str, float] | None) -> None:
        if saved is not None and self.dynamic:
            values = [saved[key] for key in _SAVED_KEYS]
            self.values = torch.tensor(values, dtype=torch.float64, device="cpu")
