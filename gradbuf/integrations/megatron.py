"""gradbuf in place of Megatron's wrappers. Only Core's wrapper and install() import Megatron."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradbuf.integrations._megatron.local import LocalDDP

if TYPE_CHECKING:
    from gradbuf.integrations._megatron.core import DistributedDataParallel

__all__ = ["DistributedDataParallel", "LocalDDP", "install"]


def install() -> None:
    """From now on, whatever constructs Megatron Core's DistributedDataParallel gets gradbuf's.

    Call it on every rank before the model is built, before or after Megatron is imported.
    """
    from gradbuf.integrations._megatron import core

    core.install()


def __getattr__(name: str) -> Any:
    if name != "DistributedDataParallel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gradbuf.integrations._megatron import core

    return core.DistributedDataParallel
