"""What adapters and checkpoints may use of gradbuf's optimizers, beyond their public methods."""

# ruff: noqa: SLF001

import contextlib
from typing import Any

from gradbuf.optim._base import MainGradOptimizer
from gradbuf.optim._gradients import StepGradients as StepGradients


def gradients_of(optimizer: object) -> StepGradients | None:
    """None unless the optimizer is gradbuf's, or one of Lightning's wrappers around such a one."""
    return optimizer._gradients if isinstance(optimizer, MainGradOptimizer) else None


def is_sharded(optimizer: object) -> bool:
    return (gradients := gradients_of(optimizer)) is not None and gradients.sharded


def whole_state(optimizer: Any, wrapper_closed: bool = False) -> dict[str, Any]:
    """A state_dict() that one rank can save for all. Collective if the optimizer is sharded."""
    if not is_sharded(optimizer):
        return optimizer.state_dict()
    if wrapper_closed:
        # full_state_dict() would bind anew, and forget the shards. The communicators live on.
        return optimizer._made_whole(optimizer.state_dict(), masters=True)
    return optimizer.full_state_dict()


def check_loadable(optimizer: Any, saved: dict[str, Any]) -> None:
    optimizer._match(saved)


def undone_on_error(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    return optimizer._undone_on_error()
