"""Optimizers that read `main_grad`. Only the names in `__all__` are public."""

from gradbuf.optim._adamw import AdamW
from gradbuf.optim._loss_scale import DynamicLossScale
from gradbuf.optim._mixed import MixedPrecisionOptimizer

__all__ = ["AdamW", "DynamicLossScale", "MixedPrecisionOptimizer"]
