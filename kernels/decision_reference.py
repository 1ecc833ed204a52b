"""The step's decision in plain PyTorch, and the layout of its tensors. decide.py is its kernel.

All of these tensors are float64 vectors, which the enums below index.
"""

import enum
from typing import NamedTuple

import torch

from gradbuf.kernels.step_reference import Coefficients


class Message(enum.IntEnum):
    """What the ranks sum. TOKENS has a count for each pipeline stage.

    For a model that is split over ranks, two counts follow: of the ranks that need a scaled loss,
    and of those that have scaled one. Then come triples (1, c, c * c) of checksums c. Their sums
    show a variance unless every c is equal.
    """

    SQUARES = 0
    ZEROS = 1
    ABORTED = 2
    REFUSED = 3
    TOKENS = 4


class Rule(enum.IntEnum):
    MAX_NORM = 0  # infinite for none
    DATA_RANKS = 1
    TENSOR_RANKS = 2
    # Those of a DynamicLossScale.
    MINIMUM = 3
    GROWTH_FACTOR = 4
    BACKOFF_FACTOR = 5
    GROWTH_INTERVAL = 6
    HYSTERESIS = 7


class Outcome(enum.IntEnum):
    # The loss scale's next state.
    SCALE = 0
    CLEAN_STEPS = 1
    CREDITS = 2
    # The skipped steps in all, and in a row.
    SKIPS = 3
    SKIPS_IN_A_ROW = 4
    REFUSED = 5
    PROCEED = 6
    OVERFLOWED = 7
    ZEROS = 8
    # Both are rounded to fp32.
    NORM = 9
    FACTOR = 10


class Refusal(enum.IntEnum):
    RAISED = 1
    PARTS_DIFFER = 2
    NEVER_SCALED = 3


class Evidence(NamedTuple):
    message: torch.Tensor
    stages: int
    rules: torch.Tensor
    scaled_by: torch.Tensor
    """The scale that the gradients have now: one number, in any floating dtype."""
    scale_state: torch.Tensor
    skips: torch.Tensor


class AdamSchedule(NamedTuple):
    groups: torch.Tensor
    """For each parameter group: lr, beta1, beta2, eps, weight_decay and the gradient's sign."""
    keys: torch.Tensor
    """For each tensor that is updated, in int64: its group, and its index in `steps`."""
    steps: torch.Tensor
    """fp32. A step that proceeds is counted in place."""


def clip_factor(norm: torch.Tensor, max_norm: float | torch.Tensor) -> torch.Tensor:
    """The formula of torch's clip_grad_norm_()."""
    return ((norm + 1e-6).reciprocal() * max_norm).clamp(max=1)


def total(partials: torch.Tensor, message: torch.Tensor, stage: int) -> None:
    """Completes this rank's message from the norm kernel's sums."""
    message[: Message.ABORTED] = partials.sum(0)
    # The sum over the ranks could hide a negative count.
    count = message[Message.TOKENS + stage]
    message[Message.REFUSED].masked_fill_(~((count >= 0) & count.isfinite()), 1)


def _refusal(message: torch.Tensor, parts: torch.Tensor) -> torch.Tensor:
    refused = (message[Message.REFUSED] != 0).double()
    if parts.numel() > 0:
        count, summed, squares = parts[2:].view(-1, 3).unbind(1)
        refused.masked_fill_((parts[0] > 0) & (parts[1] == 0), Refusal.NEVER_SCALED)
        refused.masked_fill_((count * squares != summed * summed).any(), Refusal.PARTS_DIFFER)
    return refused


def _next_scale(
    evidence: Evidence, overflowed: torch.Tensor, proceed: torch.Tensor
) -> list[torch.Tensor]:
    """After an aborted step both flags are false, and nothing changes."""
    scale, clean, credits = evidence.scale_state.unbind()
    minimum, growth, backoff, interval, hysteresis = evidence.rules[Rule.MINIMUM :].unbind()
    credits = credits - overflowed.double()
    clean = (clean + proceed).masked_fill(overflowed, 0)
    grows, grown = clean >= interval, scale * growth
    scale = torch.where(overflowed & (credits <= 0), (scale * backoff).maximum(minimum), scale)
    scale = torch.where(grows & (grown <= torch.finfo(torch.float32).max), grown, scale)
    return [scale, clean.masked_fill(grows, 0), torch.where(grows, hysteresis, credits)]


def _advance(schedule: AdamSchedule, proceed: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    groups, indices = schedule.keys.unbind(1)
    steps = schedule.steps.index_select(0, indices) + proceed
    schedule.steps.scatter_(0, indices, steps)
    # In fp32, 1 - 0.999 is off by 1e-5 of itself.
    settings = schedule.groups.view(-1, 6).index_select(0, groups)
    lr, beta1, beta2, eps, weight_decay, sign = settings.unbind(1)
    coefficients = Coefficients(
        grad_factor=sign * factor,
        decay=1 - lr * weight_decay,
        one_minus_beta1=1 - beta1,
        beta2=beta2,
        one_minus_beta2=1 - beta2,
        step_size=lr / (1 - beta1**steps),
        root_factor=(1 - beta2**steps).rsqrt(),
        eps=eps,
    )
    return torch.stack(coefficients, dim=1).float()


def decide(
    evidence: Evidence, schedule: AdamSchedule | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns the Outcome, and the Coefficients of each of the schedule's tensors."""
    message = evidence.message
    counts, parts = message[Message.TOKENS :].tensor_split([evidence.stages])
    max_norm, data_ranks, tensor_ranks = evidence.rules[: Rule.MINIMUM].unbind()
    refused = _refusal(message, parts)
    # The gradient is a mean over the data-parallel ranks of sums over their tokens. All ranks of a
    # tensor group count the same tokens, and so does each stage that counts any.
    tokens = counts.amax() / tensor_ranks
    by_tokens = torch.where(tokens > 0, data_ranks / tokens, 1)
    norm = (message[Message.SQUARES].sqrt() * by_tokens).float()
    clipped = clip_factor(norm, max_norm.float())
    factor = (by_tokens * evidence.scaled_by.float().reciprocal() * clipped).float()
    finite, whole = norm.isfinite(), message[Message.ABORTED] + refused == 0
    proceed, overflowed = finite & whole, ~finite & whole
    skips, in_a_row = (evidence.skips + overflowed).unbind()
    fields = _next_scale(evidence, overflowed, proceed)
    fields += [skips, in_a_row * ~proceed, refused, proceed, overflowed]
    outcome = torch.stack([*fields, message[Message.ZEROS], norm, factor])
    return outcome, None if schedule is None else _advance(schedule, proceed, factor)
