"""Decides, on the device and alike on all ranks, whether a step is made and how gradients scale."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from gradbuf import _devices
from gradbuf._engine import Engine
from gradbuf.kernels.decision_reference import Message, Outcome, Refusal
from gradbuf.optim import _fingerprint, _scalings
from gradbuf.optim._loss_scale import ScaleState

# The squared sum of 2^14 ranks' checksums is then exact in float64.
_CHECKSUMS = 2**12

Tokens = int | float | torch.Tensor | None

_CAUSES = {
    Refusal.RAISED: "one has raised in optimizer.step(), so look at its output, or else its "
    "tokens= is a tensor that is negative or not finite.",
    Refusal.PARTS_DIFFER: "the parts of the model differ in loss_scale, or the ranks of a stage in "
    "the settings of their optimizers.",
    Refusal.NEVER_SCALED: _scalings.NEVER_SCALED,
}


class AdamSettings(NamedTuple):
    """An AdamSchedule before it is uploaded."""

    groups: Sequence[float | torch.Tensor]
    steps: torch.Tensor


class StepDecision:
    """It lies on the device, and reaches the host in one copy that nothing need wait for."""

    def __init__(self, outcome: torch.Tensor, coefficients: torch.Tensor | None) -> None:
        self.outcome = outcome
        self.coefficients = coefficients
        self._copied: torch.Event | None = None

    @property
    def norm(self) -> torch.Tensor:
        """After unscaling and normalising by tokens, before clipping."""
        if self._copied is not None:
            # It may be asked for on another stream than the step's.
            self._copied.wait()
            _devices.retain_for_current_stream(self.outcome)
        return self.outcome[Outcome.NORM].float()

    def start_download(self) -> None:
        """Call it on the stream that decided, before any of the methods below."""
        self._copy = self.outcome.to("cpu", non_blocking=True)
        self._copied = _devices.event_now(self.outcome.device)

    def arrived(self) -> bool:
        """Whether read() need not wait."""
        return self._copied is None or self._copied.query()

    @functools.cached_property
    def _values(self) -> list[float]:
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        return self._copy.tolist()

    def read(self, field: Outcome) -> float:
        return self._values[field]

    def check_not_refused(self, step: str) -> None:
        if refused := int(self.read(Outcome.REFUSED)):
            raise RuntimeError(f"gradbuf: no rank has made {step}: {_CAUSES[Refusal(refused)]}")


def check_tokens(tokens: Tokens) -> None:
    """The value of a tensor on a device is left to the kernels."""
    if isinstance(tokens, torch.Tensor) and tokens.numel() == 1:
        tokens = tokens.item() if tokens.is_cpu else None
    if not (tokens is None or (isinstance(tokens, numbers.Real) and 0 <= float(tokens) < math.inf)):
        raise ValueError(f"gradbuf: tokens must be one count of zero or more, not {tokens!r}.")


def blank_message(
    engine: Engine, tokens: Tokens, aborted: bool, refused: bool
) -> list[float | torch.Tensor]:
    """This rank's Message, with all that the host knows."""
    stage, stages = engine.settings.position.pipeline
    message: list[float | torch.Tensor] = [0.0] * (Message.TOKENS + stages)
    message[Message.ABORTED], message[Message.REFUSED] = aborted, refused
    message[Message.TOKENS + stage] = 0.0 if tokens is None else tokens
    return message


def sum_over_model(message: torch.Tensor, engine: Engine) -> None:
    """Sums the message over every rank that holds part of the model."""
    position, data = engine.settings.position, engine.comm
    if position.splits_model and data.world * position.parts == dist.get_world_size():
        _sum_over(message, None)
        return
    if data.world > 1:
        data.sum(message)
    for group in position.other_parts or ():
        _sum_over(message, group)


def tensor_group(engine: Engine) -> dist.ProcessGroup | None:
    position = engine.settings.position
    if position.tensor[1] == 1:
        return None
    # Of the pipeline's group and the tensor's, it lists those that have several ranks.
    assert position.other_parts
    return position.other_parts[-1]


def sum_over_stage(message: torch.Tensor, engine: Engine, over_data: bool) -> None:
    """For grad_norms(). Sums over the tensor group, and over the data group too if `over_data`."""
    data, tensor, call = engine.comm, tensor_group(engine), "grad_norms"
    over_data = over_data and data.world > 1
    if over_data and tensor is not None and data.world * tensor.size() == dist.get_world_size():
        _sum_over(message, None, call)
        return
    if over_data:
        data.sum(message)
    if tensor is not None:
        _sum_over(message, tensor, call)


def _sum_over(message: torch.Tensor, group: dist.ProcessGroup | None, call: str = "step") -> None:
    try:
        dist.all_reduce(message, group=group)
    except RuntimeError as error:
        raise RuntimeError(
            "gradbuf: a rank with another part of the model has died, is stuck, or did not call "
            f"optimizer.{call}(). ({error})"
        ) from error


def _moments(fingerprint: list[str]) -> list[int]:
    checksum = _fingerprint.checksum(fingerprint) % _CHECKSUMS
    return [1, checksum, checksum**2]


def model_part(
    engine: Engine, scale: ScaleState, settings: list[str], needs_scaling: bool, has_scaled: bool
) -> list[int]:
    """The end of a split model's Message.

    All its parts need one loss scale, and a stage's ranks the same `settings`.
    """
    stage, stages = engine.settings.position.pipeline
    values = [needs_scaling, has_scaled, *_moments([repr(scale.setting)])]
    return values + [0, 0, 0] * stage + _moments(settings) + [0, 0, 0] * (stages - 1 - stage)
