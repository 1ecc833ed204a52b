"""Decides, on the device and alike on all ranks, whether a step is made and how gradients scale."""

import collections
import enum
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from gradbuf._engine import Engine
from gradbuf.kernels import step_kernels
from gradbuf.optim import _fingerprint, _scalings
from gradbuf.optim._loss_scale import ScaleState
from gradbuf.optim._state import LocalParam

# The squared sum of 2^14 ranks' checksums is then exact in float64.
_CHECKSUMS = 2**12

Tokens = int | float | torch.Tensor | None


class _Field(enum.IntEnum):
    """The start of the summed message. Each stage's token count follows, then model_part()."""

    SQUARES = 0
    ZEROS = 1
    ABORTED = 2
    REFUSED = 3
    TOKENS = 4


class Refusal(enum.IntEnum):
    RAISED = 1
    PARTS_DIFFER = 2
    NEVER_SCALED = 3

    def error(self, step: str) -> RuntimeError:
        cause = {
            Refusal.RAISED: "one has raised in optimizer.step(), so look at its output, or else "
            "its tokens= is a tensor that is negative or not finite.",
            Refusal.PARTS_DIFFER: "the parts of the model differ in loss_scale, or the ranks of "
            "a stage in the settings of their optimizers.",
            Refusal.NEVER_SCALED: _scalings.NEVER_SCALED,
        }
        return RuntimeError(f"gradbuf: no rank has made {step}: {cause[self]}")


@dataclass(frozen=True)
class StepDecision:
    """Each field is a tensor with no dimensions, so that the host need not wait for any."""

    proceed: torch.Tensor
    overflowed: torch.Tensor
    refused: torch.Tensor
    """A Refusal, or 0."""
    norm: torch.Tensor
    """After unscaling and normalising by tokens, before clipping."""
    zeros: torch.Tensor
    factor: torch.Tensor
    """Unscales, normalises and clips a gradient."""


def check_tokens(tokens: Tokens) -> None:
    """The value of a tensor on a device is left to measure()."""
    if isinstance(tokens, torch.Tensor) and tokens.numel() == 1:
        tokens = tokens.item() if tokens.is_cpu else None
    if not (tokens is None or (isinstance(tokens, numbers.Real) and 0 <= float(tokens) < math.inf)):
        raise ValueError(f"gradbuf: tokens must be one count of zero or more, not {tokens!r}.")


def measure(
    local_params: Sequence[LocalParam],
    engine: Engine,
    unscale: torch.Tensor,
    tokens: Tokens,
    aborted: bool,
    refused: bool,
) -> torch.Tensor:
    """Returns this rank's message. It reads each gradient once."""
    stage, stages = engine.settings.position.pipeline
    message = unscale.new_zeros(_Field.TOKENS + stages, dtype=torch.float64)
    by_weight = collections.defaultdict(list)
    for local in local_params:
        by_weight[local.norm_weight].append(local.grad)
    kernels = step_kernels.select(engine.inventory.device)
    for weight, grads in by_weight.items():
        message[: _Field.ABORTED] += kernels.norm(grads, unscale) * weight
    if aborted:
        message[_Field.ABORTED].fill_(1)
    if refused:
        message[_Field.REFUSED].fill_(1)
    if tokens is not None:
        count = message[_Field.TOKENS + stage]
        if not torch.is_tensor(tokens) or tokens.is_cpu:
            count.fill_(float(tokens))
        else:
            count.copy_(tokens.detach().reshape(()))
            # The host cannot check it without waiting, and the sum could hide a negative count.
            message[_Field.REFUSED].copy_(~((count >= 0) & count.isfinite()))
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


def _sum_over(message: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    try:
        dist.all_reduce(message, group=group)
    except RuntimeError as error:
        raise RuntimeError(
            "gradbuf: a rank with another part of the model has died, is stuck, or did not call "
            f"optimizer.step(). ({error})"
        ) from error


def clip_factor(norm: torch.Tensor, max_norm: float) -> torch.Tensor:
    """The formula of torch's clip_grad_norm_()."""
    return (max_norm / (norm + 1e-6)).clamp(max=1)


def decide(
    message: torch.Tensor, engine: Engine, unscale: torch.Tensor, max_norm: float | None
) -> StepDecision:
    position = engine.settings.position
    counts, parts = message[_Field.TOKENS :].tensor_split([position.pipeline[1]])
    refused = (message[_Field.REFUSED] != 0).long()
    if position.splits_model:
        never_scaled = (parts[0] > 0) & (parts[1] == 0)
        count, total, squares = parts[2:].view(-1, 3).unbind(1)
        differ = (count * squares != total * total).any()
        refused = refused.masked_fill(never_scaled, Refusal.NEVER_SCALED)
        refused = refused.masked_fill(differ, Refusal.PARTS_DIFFER)
    # The gradient is a mean over the data-parallel ranks of sums over their tokens. All ranks of a
    # tensor group count the same tokens, and so does each stage that counts any.
    tokens = counts.amax() / position.tensor[1]
    by_tokens = torch.where(tokens > 0, engine.data_size / tokens, 1)
    norm = (message[_Field.SQUARES].sqrt() * by_tokens).float()
    factor = by_tokens * unscale
    if max_norm is not None:
        factor = factor * clip_factor(norm, max_norm)
    finite, whole = norm.isfinite(), message[_Field.ABORTED] + refused == 0
    zeros = message[_Field.ZEROS]
    return StepDecision(finite & whole, ~finite & whole, refused, norm, zeros, factor.float())


def _moments(fingerprint: list[str]) -> list[int]:
    checksum = _fingerprint.checksum(fingerprint) % _CHECKSUMS
    return [1, checksum, checksum**2]


def model_part(
    engine: Engine, scale: ScaleState, settings: list[str], needs_scaling: bool, has_scaled: bool
) -> torch.Tensor:
    """All parts of a split model need one loss scale, and a stage's ranks the same `settings`.

    The ranks sum (1, c, c * c) for a checksum c. The sums show a variance unless every c is equal.
    """
    stage, stages = engine.settings.position.pipeline
    values = [needs_scaling, has_scaled, *_moments([repr(scale.setting)])]
    values += [0, 0, 0] * stage + _moments(settings) + [0, 0, 0] * (stages - 1 - stage)
    return step_kernels.upload(values, torch.float64, engine.inventory.device)
