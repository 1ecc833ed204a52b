"""What the ranks' optimizers must have in common, or their replicas would drift apart."""

import contextlib
import numbers
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gradbuf._engine import owner_of

BUILDING = "build the optimizer"
# Settings of a group that choose an implementation. They belong to the optimizer, not to the run.
IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
_OPTIONS = (
    "max_grad_norm",
    "loss_scale",
    "unused_as_zero",
    "shard",
    "overlap_gather",
    "moments_dtype",
)


def options_in(group: dict[str, Any], defaults: Iterable[str]) -> list[str]:
    return [name for name in _OPTIONS if name in group and name not in defaults]


def check_no_options_in(group: dict[str, Any], defaults: Iterable[str]) -> None:
    if names := options_in(group, defaults):
        raise ValueError(
            f"gradbuf: {names[0]} is in a parameter group, where it would have no effect. It "
            "applies to the whole optimizer, so pass it as a keyword."
        )


def _text(value: object, may_wait: bool) -> str:
    if value is None or isinstance(value, (bool, str, torch.dtype)):
        return str(value)
    if isinstance(value, (tuple, list)):
        return f"({', '.join([_text(item, may_wait) for item in value])})"
    if isinstance(value, torch.Tensor) and value.numel() == 1 and (value.is_cpu or may_wait):
        value = value.item()
    if isinstance(value, (float, int, numbers.Real)):
        return f"{float(value):.6g}"
    return f"a {type(value).__name__}"


def settings_of(
    group: dict[str, Any], defaults: Iterable[str], label: str, may_wait: bool
) -> list[str]:
    """A setting that is a tensor on a device is read only if the host `may_wait` for it."""
    # Some optimizers have no defaults, and take all their settings from the groups.
    names = sorted({"lr", *(defaults or group)} - {"params", "param_names", *IMPLEMENTATION})
    return [f"{name}={_text(group.get(name), may_wait)} for {label}" for name in names]


def checksum(fingerprint: Iterable[str]) -> int:
    """Fits an int32, and is never 0."""
    return zlib.crc32("\n".join(fingerprint).encode()) % (2**31 - 1) + 1


def _tensors_in(params: Any) -> Iterator[torch.Tensor]:
    if isinstance(params, torch.Tensor):
        yield params
    elif isinstance(params, dict):
        yield from _tensors_in(params.get("params"))
    elif isinstance(params, torch.optim.Optimizer):
        yield from _tensors_in(params.param_groups)
    elif isinstance(params, Iterable) and not isinstance(params, str):
        for item in params:
            yield from _tensors_in(item)


@contextlib.contextmanager
def checking_arguments(params: object) -> Iterator[None]:
    """If the block raises, so do the ranks that have gone on to compare their optimizers."""
    try:
        yield
    except Exception:
        engine = next(filter(None, map(owner_of, _tensors_in(params))), None)
        if engine is None or engine.joining:
            raise
        with engine.comm.meet(BUILDING).raising_together():
            raise
