"""Decides, on the device and alike on all ranks, whether a step is made and how gradients scale."""

from __future__ import annotations

import collections
import enum
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from gradbuf._engine import Engine
from gradbuf.optim._binding import Piece
from gradbuf.optim._kernels import StepKernels

Tokens = int | float | torch.Tensor | None


class _Field(enum.IntEnum):
    """Of the message that the ranks sum. The token counts come last, one for each stage."""

    SQUARES = 0
    ZEROS = 1
    ABORTED = 2
    TOKENS = 3


@dataclass(frozen=True)
class Verdict:
    """Tensors with no dimensions."""

    proceed: torch.Tensor
    overflowed: torch.Tensor
    norm: torch.Tensor
    """After unscaling and normalising by tokens, before clipping."""
    zeros: torch.Tensor
    factor: torch.Tensor
    """Unscales, normalises and clips a gradient."""


def check_tokens(tokens: Tokens) -> None:
    is_count = isinstance(tokens, numbers.Real) and 0 <= float(tokens) < float("inf")
    if not (tokens is None or is_count or (torch.is_tensor(tokens) and tokens.numel() == 1)):
        raise ValueError(f"gradbuf: tokens must be one count of zero or more, not {tokens!r}.")


def measure(
    pieces: Sequence[Piece],
    kernels: StepKernels,
    engine: Engine,
    unscale: torch.Tensor,
    tokens: Tokens,
    aborted: bool,
) -> torch.Tensor:
    """Returns this rank's message. It reads each gradient once."""
    stage, stages = engine.settings.place.pipeline
    message = unscale.new_zeros(_Field.TOKENS + stages, dtype=torch.float64)
    by_share = collections.defaultdict(list)
    for piece in pieces:
        by_share[piece.norm_share].append(piece.grad)
    for share, grads in by_share.items():
        message[: _Field.ABORTED] += kernels.norm(grads, unscale) * share
    if aborted:
        message[_Field.ABORTED].fill_(1)
    if tokens is not None:
        if torch.is_tensor(tokens) and tokens.device == message.device:
            message[_Field.TOKENS + stage].copy_(tokens.reshape(()))
        else:
            message[_Field.TOKENS + stage].fill_(float(tokens))
    return message


def share(message: torch.Tensor, engine: Engine) -> None:
    """Sums the message over every rank that holds part of the model."""
    if engine.settings.place.splits_model:
        dist.all_reduce(message)
    elif engine.channel.world > 1:
        engine.channel.sequencer.wait(engine.channel.sequencer.sum(message))


def decide(
    message: torch.Tensor, engine: Engine, unscale: torch.Tensor, max_norm: float | None
) -> Verdict:
    # The gradient is a mean over the data-parallel ranks of sums over their tokens. All ranks of a
    # tensor group count the same tokens, and so does each stage that counts any.
    tokens = message[_Field.TOKENS :].amax() / engine.settings.place.tensor[1]
    by_tokens = torch.where(tokens > 0, engine.data_size / tokens, 1)
    # A tensor's count cannot be checked on the host. A bad one makes the step a visible skip.
    by_tokens = torch.where(message[_Field.TOKENS :].amin() >= 0, by_tokens, torch.nan)
    norm = (message[_Field.SQUARES].sqrt() * by_tokens).float()
    factor = by_tokens * unscale
    if max_norm is not None:
        factor = factor * (max_norm / (norm + 1e-6)).clamp(max=1)
    finite, whole = norm.isfinite(), message[_Field.ABORTED] == 0
    return Verdict(finite & whole, ~finite & whole, norm, message[_Field.ZEROS], factor.float())
