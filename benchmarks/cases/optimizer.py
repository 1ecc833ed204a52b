"""Norm, clipping, AdamW and the write-back of bf16 weights, from reduced fp32 gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from results import Table, compare
from timing import Setting
from torch import nn
from workloads import gpt2_shapes

import gradbuf
from gradbuf.optim import AdamW, MixedPrecisionOptimizer

PEER = "clip_grad_norm_ + fused AdamW + copy-back"
HEADLINE, AROUND_TORCH = "gradbuf AdamW", "gradbuf's masters around fused AdamW"
NARROW = "gradbuf AdamW, bf16 moments"
TARGETS = {HEADLINE: 0.7, NARROW: 0.65}
MAX_NORM = 1.0


@dataclass
class Stepper:
    weights: list[torch.Tensor]
    # Not timed: some contenders clip their gradients in place.
    refill: Callable[[], object]
    step: Callable[[], object]


def _with_torch(weights: list[torch.Tensor], grads: list[torch.Tensor]) -> Stepper:
    weights = [weight.clone() for weight in weights]
    masters = [weight.float() for weight in weights]
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer = torch.optim.AdamW(masters, fused=True)

    def step() -> None:
        nn.utils.clip_grad_norm_(masters, MAX_NORM, foreach=True)
        optimizer.step()
        torch._foreach_copy_(weights, masters)

    return Stepper(weights, lambda: torch._foreach_copy_([m.grad for m in masters], grads), step)


def _with_gradbuf(
    weights: list[torch.Tensor],
    grads: list[torch.Tensor],
    build: Callable[..., torch.optim.Optimizer],
) -> Stepper:
    model = gradbuf.DistributedDataParallel(nn.ParameterList(weight.clone() for weight in weights))
    optimizer = build(model.parameters(), max_grad_norm=MAX_NORM)

    def refill() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(list(model.parameters()), grads)

    return Stepper(list(model.parameters()), refill, optimizer.step)


def _around_torch(params: list[nn.Parameter], **options: float) -> torch.optim.Optimizer:
    return MixedPrecisionOptimizer(torch.optim.AdamW(params, fused=True), **options)


def step(setting: Setting) -> Iterator[Table]:
    torch.manual_seed(0)
    shapes = gpt2_shapes(8 if setting.small else 392)
    weights = [torch.randn(shape, device=setting.device).mul(0.02).bfloat16() for shape in shapes]
    grads = [torch.randn_like(weight) for weight in weights]
    field = {
        HEADLINE: _with_gradbuf(weights, grads, AdamW),
        NARROW: _with_gradbuf(
            weights, grads, functools.partial(AdamW, moments_dtype=torch.bfloat16)
        ),
        AROUND_TORCH: _with_gradbuf(weights, grads, _around_torch),
        PEER: _with_torch(weights, grads),
    }

    def turn(clock: Callable[..., float], stepper: Stepper, _: int) -> float:
        stepper.refill()
        return clock(stepper.step)

    for name, stepper in reversed(field.items()):
        for number in range(3):
            turn(setting.wall_ms, stepper, number)
        # Rounded moments are off by up to 2^-7 in the second step, and twice that in the third. The
        # update, of 1e-3, has the first moment's error and half of the second's.
        slack = 1e-3 * 1.5 * 3 * 2**-7 if name == NARROW else 0
        for weight, expected in zip(stepper.weights, field[PEER].weights, strict=True):
            # The masters differ in their last bits, which may round a weight the other way.
            if not torch.allclose(weight, expected, rtol=2**-7, atol=1e-6 + slack):
                raise SystemExit(f"{name} gives wrong weights.")

    def timed(clock: Callable[..., float], suffix: str) -> Table:
        turns = {name: functools.partial(turn, clock, stepper) for name, stepper in field.items()}
        numel = sum(weight.numel() for weight in weights)
        title = f"norm, clip, AdamW and write-back of {numel / 1e6:.0f}M bf16 weights{suffix}"
        return compare("optimizer", title, setting.take_turns(turns, 31), {}, TARGETS)

    yield timed(setting.wall_ms, "")
    if setting.device.type == "cuda":
        # It waits for the norm, so the host cannot run ahead of it.
        del field[AROUND_TORCH]
        yield timed(setting.device_ms, ", on the device alone")
