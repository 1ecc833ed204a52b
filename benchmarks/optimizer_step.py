"""Times norm, clipping, AdamW and the write-back of bf16 weights, each way in one run.

    python benchmarks/optimizer_step.py [--json FILE]
    torchrun --nproc-per-node 2 benchmarks/optimizer_step.py

The model has GPT-2's 148 tensors, at a width that gives 42M elements. Every contender starts from
the same reduced fp32 gradients.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from harness import Clock, Result, device_ms, gpt2_shapes, hardware, main, summarise
from torch import nn

import gradbuf
from gradbuf.optim import AdamW, MixedPrecisionOptimizer

BASELINE = "clip_grad_norm_ + fused AdamW + copy-back"
MAX_NORM = 1.0


@dataclass
class Contender:
    weights: list[torch.Tensor]
    # Not timed: some contenders clip their gradients in place.
    refill: Callable[[], object]
    step: Callable[[], object]


def with_torch(weights: list[torch.Tensor], grads: list[torch.Tensor]) -> Contender:
    weights = [weight.clone() for weight in weights]
    masters = [weight.float() for weight in weights]
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer = torch.optim.AdamW(masters, fused=True)

    def step() -> None:
        nn.utils.clip_grad_norm_(masters, MAX_NORM, foreach=True)
        optimizer.step()
        torch._foreach_copy_(weights, masters)

    return Contender(weights, lambda: torch._foreach_copy_([m.grad for m in masters], grads), step)


def with_gradbuf(
    weights: list[torch.Tensor],
    grads: list[torch.Tensor],
    build: Callable[..., torch.optim.Optimizer],
) -> Contender:
    model = gradbuf.DistributedDataParallel(nn.ParameterList(weight.clone() for weight in weights))
    optimizer = build(model.parameters(), max_grad_norm=MAX_NORM)

    def refill() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(list(model.parameters()), grads)

    return Contender(list(model.parameters()), refill, optimizer.step)


def around_torch(params: list[nn.Parameter], **options: float) -> torch.optim.Optimizer:
    return MixedPrecisionOptimizer(torch.optim.AdamW(params, fused=True), **options)


def measure(
    device: torch.device, width: int, repeats: int, clock: Clock
) -> tuple[list[Result], str]:
    torch.manual_seed(0)
    shapes = gpt2_shapes(width)
    weights = [torch.randn(shape, device=device).mul(0.02).bfloat16() for shape in shapes]
    grads = [torch.randn_like(weight) for weight in weights]
    builders = {"gradbuf AdamW": AdamW, "MixedPrecisionOptimizer(fused AdamW)": around_torch}
    if clock is device_ms:
        # It waits for the norm, so the host cannot run ahead of it.
        del builders["MixedPrecisionOptimizer(fused AdamW)"]
    if dist.get_world_size() > 1:
        builders["gradbuf AdamW, shard=True, with its gather"] = functools.partial(
            AdamW, shard=True
        )
    field = {BASELINE: with_torch(weights, grads)}
    field |= {name: with_gradbuf(weights, grads, build) for name, build in builders.items()}

    def timed(contender: Contender) -> float:
        contender.refill()
        dist.barrier()
        return clock(contender.step, device)

    for name, contender in field.items():
        for _ in range(3):
            timed(contender)
        for weight, expected in zip(contender.weights, field[BASELINE].weights, strict=True):
            # The masters differ in their last bits, which may round a weight the other way.
            if not torch.allclose(weight, expected, rtol=2**-7, atol=1e-6):
                raise SystemExit(f"{name} gives wrong weights.")

    times: dict[str, list[float]] = {name: [] for name in field}
    for _ in range(repeats):
        for name, contender in field.items():
            times[name].append(timed(contender))
    return summarise(times, BASELINE), (
        f"{sum(weight.numel() for weight in weights):,} bf16 weights, {dist.get_world_size()} "
        f"rank(s), {hardware(device)}, torch {torch.__version__}, {repeats} repeats, "
        f"{clock.__name__}"
    )


if __name__ == "__main__":
    main(__doc__, measure, default_width=392)
