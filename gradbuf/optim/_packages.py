"""What MixedPrecisionOptimizer must know of other packages' optimizers, which it never imports."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim import Optimizer

from gradbuf.optim._proxies import MasterProxy


def _is_from(optimizer: Optimizer, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(optimizer).__mro__)


def quantizes_in_blocks(optimizer: Optimizer) -> bool:
    if _is_from(optimizer, "bitsandbytes"):
        return getattr(getattr(optimizer, "args", None), "optim_bits", 32) < 32
    return _is_from(optimizer, "torchao") and getattr(optimizer, "block_size", math.inf) < math.inf


@contextlib.contextmanager
def overrides_carried(optimizer: Any, proxies: Iterable[MasterProxy]) -> Iterator[None]:
    """bitsandbytes finds a parameter's own settings by its id. Enter it before showing masters."""
    if not _is_from(optimizer, "bitsandbytes"):
        yield
        return
    if not optimizer.initialized:
        # Through the instance it would see proxies.
        type(optimizer).check_overrides(optimizer)
    by_id = optimizer.mng.pid2config
    carried = {id(p.tensor): by_id[id(p.param)] for p in proxies if id(p.param) in by_id}
    by_id.update(carried)
    try:
        yield
    finally:
        for key in carried:
            del by_id[key]


def unpacked(optimizer: Optimizer, state: dict[Any, Any]) -> dict[Any, Any]:
    """A parameter's state as step() needs it. The state_dict() of bitsandbytes nests part of it."""
    nest = getattr(optimizer, "_FSDP_WRAPPED_QUANT_STATE_KEY", None)
    if nest is None or nest not in state:
        return state
    return {key: value for key, value in state.items() if key != nest} | state[nest]
