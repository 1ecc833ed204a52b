"""Strategies for Lightning's Trainer and Fabric. Importing this registers both as "gradbuf"."""

from gradbuf.integrations import _frameworks

_frameworks.require("lightning", (2, 6), (3,), "lightning")

from lightning.fabric.strategies import STRATEGY_REGISTRY as _FABRIC_REGISTRY  # noqa: E402
from lightning.pytorch.strategies import StrategyRegistry as _TRAINER_REGISTRY  # noqa: E402

from gradbuf.integrations._lightning_fabric import GradbufFabricStrategy  # noqa: E402
from gradbuf.integrations._lightning_trainer import GradbufStrategy  # noqa: E402

__all__ = ["GradbufFabricStrategy", "GradbufStrategy"]

GradbufStrategy.register_strategies(_TRAINER_REGISTRY)
GradbufFabricStrategy.register_strategies(_FABRIC_REGISTRY)
