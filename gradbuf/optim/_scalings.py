"""Records which loss scale each backward began with, so that a step can refuse a wrong one."""

import collections
import weakref
from collections.abc import Iterable, Sequence

import torch

from gradbuf import _torch
from gradbuf._engine import Engine, live
from gradbuf.optim._loss_scale import ScaleState

# More than any step has microbatches.
_REMEMBERED = 4096
NEVER_SCALED = (
    "the optimizer has a loss_scale, but the loss was never scaled. Call "
    "optimizer.scale_loss(loss).backward()."
)


class Scalings:
    def __init__(self) -> None:
        # The numbers of the engine's backwards that began at a loss with this scale.
        self.backwards: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)
        # Whether the user has scaled a loss whose backward is still to come.
        self.pending = False


_ByScale = weakref.WeakKeyDictionary[ScaleState, Scalings]
_by_engine: weakref.WeakKeyDictionary[Engine, _ByScale] = weakref.WeakKeyDictionary()


def _records(engine: Engine) -> _ByScale:
    if (records := _by_engine.get(engine)) is None:
        records = _by_engine[engine] = weakref.WeakKeyDictionary()
    return records


def record(scale: ScaleState, engines: Sequence[Engine], outputs: object, by_user: bool) -> None:
    records = {engine: _records(engine).setdefault(scale, Scalings()) for engine in engines}
    if not scale.enabled and all(len(_records(engine)) == 1 for engine in engines):
        return

    def began(_: torch.Tensor) -> None:
        for engine, scalings in records.items():
            scalings.backwards.append(engine.reducer.backwards + (not engine.reducer.in_pass))
            scalings.pending = False
        if scale.enabled:
            _record_if_reached(scale, [e for e in live() if e not in records])

    for output in _torch.tree_leaves(outputs):
        if isinstance(output, torch.Tensor) and output.grad_fn is not None:
            output.register_hook(began)
            for scalings in records.values():
                scalings.pending |= by_user


def _record_if_reached(scale: ScaleState, others: Sequence[Engine]) -> None:
    """Call inside a backward, which may also reach the wrappers of other optimizers."""
    before = {engine: engine.reducer.backwards for engine in others}

    def ended() -> None:
        for engine, count in before.items():
            if engine.reducer.backwards != count:
                _records(engine).setdefault(scale, Scalings()).backwards.append(count + 1)

    if before:
        _torch.queue_after_backward(ended)


def check_not_scaled_by_user(scale: ScaleState, engines: Sequence[Engine]) -> None:
    pending = [s for e in engines if (s := _records(e).get(scale)) is not None and s.pending]
    for scalings in pending:
        scalings.pending = False
    if pending:
        raise RuntimeError(
            "gradbuf: the loss would be scaled twice, since the framework's backward applies the "
            "optimizer's loss_scale. Leave scale_loss() out."
        )


def ever_scaled(scale: ScaleState, engine: Engine) -> bool:
    return any(map(scale.always_equals, _records(engine)))


def check(scale: ScaleState, engine: Engine, slots: Iterable[int], since: int) -> None:
    """Raises if the backwards after number `since` were seen to have another scale."""
    used = (slot for slot in slots if engine.inventory.entries[slot].outer.grad is not None)
    if _scaled_by_another(scale, engine, used, since):
        raise RuntimeError(
            "gradbuf: the loss was scaled by another optimizer, with another loss_scale. "
            "Use one optimizer for one loss, with several groups or, in "
            "MixedPrecisionOptimizer, a list of optimizers."
        )
    # Which stage of a pipeline has the loss depends on the schedule; see model_part().
    has_loss = engine.settings.position.pipeline[1] == 1
    if scale.enabled and has_loss and not ever_scaled(scale, engine):
        raise RuntimeError(f"gradbuf: {NEVER_SCALED}")


def _scaled_by_another(scale: ScaleState, engine: Engine, slots: Iterable[int], since: int) -> bool:
    """Whether the last backward to reach these slots came after `since`, and had another scale.

    One that began at no scaled loss tells nothing: gradient caching starts from scaled gradients.
    """
    if all(map(scale.always_equals, _records(engine))):
        return False
    last = max(map(engine.reducer.last_backward_of, slots), default=0)
    scales = [other for other, scalings in _records(engine).items() if last in scalings.backwards]
    return last > since and bool(scales) and not any(map(scale.always_equals, scales))
