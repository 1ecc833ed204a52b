"""What a contender trains, and the models that isolate one cost of the gradient path."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    """The module takes a batch and returns the loss."""
    batch: Callable[[int], Any]
    """This rank's microbatch of a given number."""
    leaves_unused: bool = False
    build_using_all: Callable[[], nn.Module] | None = None
    """The same function, with zero gradients in place of missing ones."""


def gpt2_shapes(width: int) -> list[tuple[int, ...]]:
    norm = [(width,), (width,)]
    attention = [(3 * width, width), (3 * width,), (width, width), (width,)]
    mlp = [(4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    return [(50257, width), (1024, width), *12 * (norm + attention + norm + mlp), *norm]


def generator_for(number: int) -> torch.Generator:
    return torch.Generator().manual_seed(1_000_003 * dist.get_rank() + number)


class _Unset(nn.Linear):
    def reset_parameters(self) -> None:
        """Drawing random weights would take longer than the case."""


class Chain(nn.Module):
    """Linear layers that start as the identity, so that any depth has gradients of one size."""

    def __init__(self, layers: int, width: int, bias: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(_Unset(width, width, bias) for _ in range(layers)))
        for param in self.parameters():
            (nn.init.eye_ if param.dim() == 2 else nn.init.zeros_)(param)
        self.to(dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x).square().mean()


def chain(
    device: torch.device,
    layers: int,
    width: int,
    bias: bool = True,
    dtype: torch.dtype = torch.float32,
) -> Workload:
    return Workload(
        lambda: Chain(layers, width, bias, dtype).to(device),
        lambda number: torch.randn(2, width, generator=generator_for(number)).to(device, dtype),
    )


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, gradient: torch.Tensor, model: Scripted
    ) -> torch.Tensor:
        ctx.gradient, ctx.model = gradient, model
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None]:
        if ctx.model.sleep_ms:
            with torch.profiler.record_function("backward"):
                time.sleep(ctx.model.sleep_ms / 1000)
        ctx.model.last_gradient_at_ms = 1000 * time.perf_counter()
        # Autograd adopts a tensor that nobody else refers to without copying it.
        return grad, vars(ctx).pop("gradient"), None, None


class Scripted(nn.Module):
    """Its gradients are made in forward, so backward does nothing but sleep and hand them over."""

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, sleep_ms: float
    ) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes)
        self.sleep_ms = sleep_ms
        self.last_gradient_at_ms = 0.0

    def forward(self, batch: Sequence[torch.Tensor | None]) -> torch.Tensor:
        x = torch.zeros((), device=self.weights[0].device, requires_grad=True)
        for weight, gradient in zip(self.weights, batch, strict=True):
            if gradient is not None:
                x = _HandOver.apply(x, weight, gradient.clone(), self)
        return x


def scripted(
    device: torch.device,
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype,
    sleep_ms: float = 0,
    skipped_layers: int = 0,
) -> Workload:
    generator = generator_for(0)
    gradients = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]

    def batch(number: int) -> list[torch.Tensor | None]:
        chooser = random.Random(generator_for(number).initial_seed())
        skipped = chooser.sample(range(len(shapes)), skipped_layers)
        return [None if layer in skipped else grad for layer, grad in enumerate(gradients)]

    return Workload(lambda: Scripted(shapes, dtype, sleep_ms).to(device), batch, skipped_layers > 0)
