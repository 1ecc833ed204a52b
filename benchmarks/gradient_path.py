"""Times what each way of handling gradients adds to zero_grad() and backward, in one run.

    python benchmarks/gradient_path.py [--json FILE]
    torchrun --nproc-per-node 2 benchmarks/gradient_path.py

The model has GPT-2's 148 bf16 tensors. Its backward hands out gradients that already exist, so the
gradient path is all that is timed. The same model with no wrapper is timed too, and subtracted.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from harness import Clock, Result, gpt2_shapes, hardware, main, summarise
from torch import nn

import gradbuf

BARE = "no wrapper"
BASELINE = "zero + per-tensor add + scale"


class HandOver(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, gradient: torch.Tensor
    ) -> torch.Tensor:
        ctx.gradient = gradient
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        # Autograd adopts a tensor that nobody else refers to without copying it.
        return grad, ctx.gradient.detach(), None


class ReadyGradients(nn.Module):
    def __init__(self, gradients: list[torch.Tensor]) -> None:
        super().__init__()
        self.sources = [gradient.clone() for gradient in gradients]
        self.weights = nn.ParameterList(torch.zeros_like(gradient) for gradient in gradients)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for weight, source in zip(self.weights, self.sources, strict=True):
            x = HandOver.apply(x, weight, source)
        return x


@dataclass
class Contender:
    model: nn.Module
    result: Callable[[nn.Parameter], torch.Tensor]
    before_backward: Callable[[], object] = lambda: None
    after_backward: Callable[[], object] = lambda: None


def per_tensor_accumulation(module: nn.Module, world: int) -> Contender:
    """Megatron's way to an fp32 main_grad, without overlap."""
    params = list(module.parameters())
    buffer = torch.zeros(sum(param.numel() for param in params), device=params[0].device)
    parts = buffer.split([param.numel() for param in params])
    views = {param: part.view_as(param) for param, part in zip(params, parts, strict=True)}

    def accumulate(param: torch.Tensor) -> None:
        views[param].add_(param.grad)
        param.grad = None

    def reduce() -> None:
        dist.all_reduce(buffer.mul_(1 / world))

    for param in params:
        param.register_post_accumulate_grad_hook(accumulate)
    return Contender(module, views.__getitem__, buffer.zero_, reduce)


def contenders(module: Callable[[], nn.Module], world: int) -> dict[str, Contender]:
    def grad(param: nn.Parameter) -> torch.Tensor:
        return param.grad

    def main_grad(param: nn.Parameter) -> torch.Tensor:
        return param.main_grad

    theirs, ours = nn.parallel.DistributedDataParallel, gradbuf.DistributedDataParallel
    return {
        BARE: Contender(module(), grad),
        BASELINE: per_tensor_accumulation(module(), world),
        "torch DDP, bf16 sums": Contender(theirs(module()), grad),
        "torch DDP, bf16 sums, bucket views": Contender(
            theirs(module(), gradient_as_bucket_view=True), grad
        ),
        "gradbuf": Contender(ours(module()), main_grad),
        "gradbuf, fp32_grads=True": Contender(ours(module(), fp32_grads=True), main_grad),
    }


def time_step(contender: Contender, device: torch.device, clock: Clock) -> float:
    def work() -> None:
        contender.model.zero_grad()
        contender.before_backward()
        loss.backward()
        contender.after_backward()

    loss = contender.model(torch.zeros((), device=device, requires_grad=True))
    dist.barrier()
    return clock(work, device)


def measure(
    device: torch.device, width: int, repeats: int, clock: Clock
) -> tuple[list[Result], str]:
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    # Small integers, which bf16 sums exactly.
    common = [torch.randint(-4, 5, shape, device=device).bfloat16() for shape in gpt2_shapes(width)]
    own = [gradient * (1 + rank % 2) for gradient in common]
    field = contenders(lambda: ReadyGradients(own), world)

    for name, contender in field.items():
        for _ in range(3):
            time_step(contender, device, clock)
        mean = 1 + rank % 2 if name == BARE else 1 + (world // 2) / world
        for param, gradient in zip(contender.model.parameters(), common, strict=True):
            result = contender.result(param)
            tolerance = 2 * world * torch.finfo(result.dtype).eps
            if not torch.allclose(result.float(), gradient.float() * mean, rtol=tolerance, atol=0):
                raise SystemExit(f"{name} gives wrong gradients.")

    times: dict[str, list[float]] = {name: [] for name in field}
    for _ in range(repeats):
        for name, contender in field.items():
            times[name].append(time_step(contender, device, clock))

    bare = statistics.median(times.pop(BARE))
    results = summarise(times, BASELINE, bare)
    numel = sum(gradient.numel() for gradient in common)
    kernel = field["gradbuf"].model.report().kernel
    return results, (
        f"{numel:,} bf16 gradients, {world} rank(s), {hardware(device)}, "
        f"torch {torch.__version__}, kernel {kernel}, {repeats} repeats, {clock.__name__}, "
        f"{bare:.1f} ms with no wrapper"
    )


if __name__ == "__main__":
    main(__doc__, measure, default_width=768)
