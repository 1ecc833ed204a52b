"""What the parts of a split model must have in common, checked on the device at each step.

The ranks sum (1, c, c * c) for a checksum c. The sums show a variance unless every c is equal.
"""

from __future__ import annotations

import torch

from gradbuf._engine.engine import Engine
from gradbuf.kernels import step_kernels
from gradbuf.optim import _fingerprint
from gradbuf.optim._loss_scale import ScaleState

# The squared sum of 2^14 ranks' checksums is then exact in float64.
_CHECKSUMS = 2**12


def _moments(fingerprint: list[str]) -> list[int]:
    checksum = _fingerprint.checksum(fingerprint) % _CHECKSUMS
    return [1, checksum, checksum**2]


def message(
    engine: Engine, scale: ScaleState, settings: list[str], needs_scaling: bool, has_scaled: bool
) -> torch.Tensor:
    """The loss scale must be equal in all parts, and `settings` among the ranks of a stage."""
    stage, stages = engine.settings.position.pipeline
    values = [needs_scaling, has_scaled, *_moments([repr(scale.setting)])]
    values += [0, 0, 0] * stage + _moments(settings) + [0, 0, 0] * (stages - 1 - stage)
    return step_kernels.upload(values, torch.float64, engine.inventory.device)


def differ(summed: torch.Tensor) -> torch.Tensor:
    count, total, squares = summed[2:].view(-1, 3).unbind(1)
    return (count * squares != total * total).any()


def never_scaled(summed: torch.Tensor) -> torch.Tensor:
    return (summed[0] > 0) & (summed[1] == 0)
