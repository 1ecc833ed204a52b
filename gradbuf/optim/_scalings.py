"""Which scaler has scaled which backward. Each wrapper keeps a record for each scaler."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from gradbuf._engine.engine import Engine, live

if TYPE_CHECKING:
    from gradbuf.optim._scaler import Scaler

# More than any step has microbatches.
_REMEMBERED = 4096
NEVER_SCALED = (
    "the optimizer has a loss_scale, but the loss was never scaled. Call "
    "optimizer.scale_loss(loss).backward()."
)


@dataclass
class Scalings:
    backwards: collections.deque[int] = field(
        default_factory=lambda: collections.deque(maxlen=_REMEMBERED)
    )
    """The numbers of the wrapper's backwards that began at a product of this scaler."""
    pending: bool = False
    """Whether the user has scaled a loss whose backward is still to come."""


@torch._disable_dynamo
def record(
    scaler: Scaler, engines: Sequence[Engine], products: Iterable[object], by_user: bool
) -> None:
    records = {engine: engine.scalings.setdefault(scaler, Scalings()) for engine in engines}
    if not scaler.is_enabled() and all(len(engine.scalings) == 1 for engine in engines):
        return

    def began(_: torch.Tensor) -> None:
        for engine, scalings in records.items():
            scalings.backwards.append(engine.reducer.backwards + (not engine.reducer.in_pass))
            scalings.pending = False
        if scaler.is_enabled():
            _record_if_reached(scaler, [e for e in live() if e not in records])

    for product in products:
        if isinstance(product, torch.Tensor) and product.grad_fn is not None:
            product.register_hook(began)
            for scalings in records.values():
                scalings.pending |= by_user


def _record_if_reached(scaler: Scaler, others: Sequence[Engine]) -> None:
    """Call inside a backward, which may also reach the wrappers of other optimizers."""
    before = {engine: engine.reducer.backwards for engine in others}

    def ended() -> None:
        for engine, count in before.items():
            if engine.reducer.backwards != count:
                engine.scalings.setdefault(scaler, Scalings()).backwards.append(count + 1)

    if before:
        torch.autograd.Variable._execution_engine.queue_callback(ended)


def take_pending(scaler: Scaler, engines: Sequence[Engine]) -> bool:
    pending = [s for e in engines if (s := e.scalings.get(scaler)) is not None and s.pending]
    for scalings in pending:
        scalings.pending = False
    return bool(pending)


def ever_scaled(scaler: Scaler, engine: Engine) -> bool:
    return any(map(scaler._always_equals, engine.scalings))


def check(scaler: Scaler, engine: Engine, params: Iterable[torch.Tensor], since: int) -> None:
    """Raises if the backwards after number `since` were seen to have another scale."""
    slots = (engine.slots[id(p)] for p in params if id(p) in engine.slots and p.grad is not None)
    if _scaled_by_another(scaler, engine, slots, since):
        raise RuntimeError(
            "gradbuf: the loss was scaled by another optimizer, with another loss_scale. "
            "Use one optimizer for one loss, with several groups or, in "
            "MixedPrecisionOptimizer, a list of optimizers."
        )
    # Which stage of a pipeline has the loss depends on the schedule; see _parts.py.
    has_loss = engine.settings.position.pipeline[1] == 1
    if scaler.is_enabled() and has_loss and not ever_scaled(scaler, engine):
        raise RuntimeError(f"gradbuf: {NEVER_SCALED}")


def _scaled_by_another(scaler: Scaler, engine: Engine, slots: Iterable[int], since: int) -> bool:
    """Whether the last backward to reach these slots came after `since`, and had another scale.

    One that began at no product tells nothing: gradient caching starts from scaled gradients.
    """
    if all(map(scaler._always_equals, engine.scalings)):
        return False
    last = max(map(engine.reducer.last_backward_of, slots), default=0)
    scalers = [other for other, scalings in engine.scalings.items() if last in scalings.backwards]
    return last > since and bool(scalers) and not any(map(scaler._always_equals, scalers))
