"""Optimizers that read `main_grad`. Only the names in `__all__` are public."""

from gradbuf.optim._adamw import AdamW
from gradbuf.optim._mixed import MixedPrecisionOptimizer
from gradbuf.optim._scaler import DynamicLossScale

__all__ = ["AdamW", "DynamicLossScale", "MixedPrecisionOptimizer"]
