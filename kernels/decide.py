"""One small Triton launch between the norm's all-reduce and the update.

It does what decision_reference.decide() does: the skip, the clip factor, the loss scale, and
AdamW's step counts and coefficients. Every program works out the decision, and the first stores it.
"""

import torch
import triton
import triton.language as tl

from gradbuf.kernels.decision_reference import (
    AdamSchedule,
    Evidence,
    Message,
    Outcome,
    Refusal,
    Rule,
)

BLOCK = 128
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

_SQUARES, _ZEROS, _ABORTED, _REFUSED, _TOKENS = (tl.constexpr(field.value) for field in Message)
_MAX_NORM, _DATA_RANKS, _TENSOR_RANKS, _MINIMUM, _GROWTH, _BACKOFF, _INTERVAL, _HYSTERESIS = (
    tl.constexpr(rule.value) for rule in Rule
)
_PARTS_DIFFER = tl.constexpr(Refusal.PARTS_DIFFER.value)
_NEVER_SCALED = tl.constexpr(Refusal.NEVER_SCALED.value)
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_VECTORS = ["message", "rules", "scaled_by", "scale_state", "skips", "groups"]


@triton.jit
def _refusal(message: tl.tensor, first_part: tl.tensor, length: tl.tensor) -> tl.tensor:
    refused = tl.where(tl.load(message + _REFUSED) != 0.0, 1, 0)
    if first_part < length:
        needed, scaled = tl.load(message + first_part), tl.load(message + first_part + 1)
        refused = tl.where((needed > 0.0) & (scaled == 0.0), _NEVER_SCALED, refused)
    at = first_part + 2
    while at < length:
        summed = tl.load(message + at + 1)
        differ = tl.load(message + at) * tl.load(message + at + 2) != summed * summed
        refused = tl.where(differ, _PARTS_DIFFER, refused)
        at += 3
    return refused.to(tl.float64)


@triton.jit
def _store_next_scale(
    outcome: tl.tensor,
    state: tl.tensor,
    rules: tl.tensor,
    overflowed: tl.tensor,
    proceed: tl.tensor,
) -> None:
    scale = tl.load(state)
    clean = tl.where(overflowed != 0.0, 0.0, tl.load(state + 1) + proceed)
    credits = tl.load(state + 2) - overflowed
    grows = clean >= tl.load(rules + _INTERVAL)
    grown = scale * tl.load(rules + _GROWTH)
    reduced = tl.maximum(scale * tl.load(rules + _BACKOFF), tl.load(rules + _MINIMUM))
    scale = tl.where((overflowed != 0.0) & (credits <= 0.0), reduced, scale)
    tl.store(outcome, tl.where(grows & (grown <= _LARGEST), grown, scale))
    tl.store(outcome + 1, tl.where(grows, 0.0, clean))
    tl.store(outcome + 2, tl.where(grows, tl.load(rules + _HYSTERESIS), credits))


@triton.jit
def _bias_correction(beta: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """1 - beta ** steps. A count of 0 means that the step is skipped, and any result will do."""
    power = tl.exp(tl.log(tl.where(beta > 0.0, beta, 0.5)) * tl.maximum(steps, 1.0))
    return 1.0 - tl.where(beta > 0.0, power, 0.0)


@triton.jit
def _advance(
    groups: tl.tensor,
    keys: tl.tensor,
    steps: tl.tensor,
    coefficients: tl.tensor,
    rows: tl.tensor,
    proceed: tl.tensor,
    factor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = row < rows
    group = groups + 6 * tl.load(keys + 2 * row, mask=mask, other=0)
    counter = steps + tl.load(keys + 2 * row + 1, mask=mask, other=0)
    count = tl.load(counter, mask=mask, other=0.0) + proceed.to(tl.float32)
    # A thread that has yet to load a count must not find it advanced.
    tl.debug_barrier()
    tl.store(counter, count, mask=mask)
    lr, beta1, beta2 = tl.load(group), tl.load(group + 1), tl.load(group + 2)
    taken = count.to(tl.float64)
    # In the order of step_reference.Coefficients.
    own = coefficients + 8 * row
    tl.store(own, (tl.load(group + 5) * factor).to(tl.float32), mask=mask)
    tl.store(own + 1, (1.0 - lr * tl.load(group + 4)).to(tl.float32), mask=mask)
    tl.store(own + 2, (1.0 - beta1).to(tl.float32), mask=mask)
    tl.store(own + 3, beta2.to(tl.float32), mask=mask)
    tl.store(own + 4, (1.0 - beta2).to(tl.float32), mask=mask)
    tl.store(own + 5, (lr / _bias_correction(beta1, taken)).to(tl.float32), mask=mask)
    tl.store(own + 6, (1.0 / tl.sqrt(_bias_correction(beta2, taken))).to(tl.float32), mask=mask)
    tl.store(own + 7, tl.load(group + 3).to(tl.float32), mask=mask)


@triton.jit(do_not_specialize=["stages", "length", "rows"], do_not_specialize_on_alignment=_VECTORS)
def decide_kernel(
    message: tl.tensor,
    stages: tl.int32,
    length: tl.int32,
    rules: tl.tensor,
    scaled_by: tl.tensor,
    scale_state: tl.tensor,
    skips: tl.tensor,
    outcome: tl.tensor,
    groups: tl.tensor,
    keys: tl.tensor,
    steps: tl.tensor,
    coefficients: tl.tensor,
    rows: tl.int32,
    ADAM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    refused = _refusal(message, _TOKENS + stages, length)
    most = tl.load(message + _TOKENS)
    stage = stages - 1
    while stage > 0:
        most = tl.maximum(most, tl.load(message + _TOKENS + stage))
        stage -= 1
    tokens = most / tl.load(rules + _TENSOR_RANKS)
    data_ranks = tl.load(rules + _DATA_RANKS)
    by_tokens = data_ranks / tl.where(tokens > 0.0, tokens, data_ranks)
    norm = (tl.sqrt(tl.load(message + _SQUARES)) * by_tokens).to(tl.float32)
    finite = norm <= _LARGEST
    # If it is not finite, the step is skipped and any factor will do.
    inverse = tl.div_rn(1.0, tl.where(finite, norm, 1.0) + 1e-6)
    clipped = tl.minimum(inverse * tl.load(rules + _MAX_NORM).to(tl.float32), 1.0).to(tl.float64)
    unscale = tl.div_rn(1.0, tl.load(scaled_by).to(tl.float32)).to(tl.float64)
    factor = (by_tokens * unscale * clipped).to(tl.float32).to(tl.float64)
    whole = tl.load(message + _ABORTED) + refused == 0.0
    proceed = tl.where(finite & whole, 1.0, 0.0).to(tl.float64)
    overflowed = tl.where(whole, 1.0 - proceed, 0.0)

    if tl.program_id(0) == 0:
        # In the order of Outcome.
        _store_next_scale(outcome, scale_state, rules, overflowed, proceed)
        tl.store(outcome + 3, tl.load(skips) + overflowed)
        tl.store(outcome + 4, (tl.load(skips + 1) + overflowed) * (1.0 - proceed))
        tl.store(outcome + 5, refused)
        tl.store(outcome + 6, proceed)
        tl.store(outcome + 7, overflowed)
        tl.store(outcome + 8, tl.load(message + _ZEROS))
        tl.store(outcome + 9, norm.to(tl.float64))
        tl.store(outcome + 10, factor)
    if ADAM:
        _advance(groups, keys, steps, coefficients, rows, proceed, factor, BLOCK)


def launch(
    evidence: Evidence, schedule: AdamSchedule | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    message, stages, *vectors = evidence
    outcome = message.new_empty(len(Outcome))
    rows = 0 if schedule is None else schedule.keys.shape[0]
    coefficients = None if schedule is None else schedule.steps.new_empty((rows, 8))
    adam = (None,) * 4 if schedule is None else (*schedule, coefficients)
    arguments = (message, stages, message.numel(), *vectors, outcome, *adam, rows)
    programs = max(1, -(-rows // BLOCK))
    decide_kernel[(programs,)](*arguments, schedule is not None, BLOCK, **OPTIONS)
    return outcome, coefficients
