"""The models whose whole steps are timed: four transformers, GPT-2, or the user's own."""

from __future__ import annotations

import functools
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from workloads import Workload, generator_for

KINDS = ("GPT", "mixture of experts", "misordered", "reentrant")
LAYERS, HEADS, EXPERTS = 4, 4, 8


class Attention(nn.Module):
    def __init__(self, width: int, heads: int = HEADS) -> None:
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(width), heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def _mlp(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(width), _mlp(width, 4 * width)

    def forward(self, x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return x + self.mlp(self.norm(x))


class Experts(nn.Module):
    """Routes by token, so that no contender's rounding changes a route."""

    def __init__(self, width: int, run_idle: bool) -> None:
        super().__init__()
        self.norm, self.run_idle = nn.LayerNorm(width), run_idle
        self.experts = nn.ModuleList(_mlp(width, width // 2) for _ in range(EXPERTS))

    def forward(self, x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        routes = tokens.flatten() % EXPERTS
        order = routes.argsort(stable=True)
        shares = self.norm(x).flatten(0, 1)[order].split(routes.bincount(None, EXPERTS).tolist())
        pairs = zip(self.experts, shares, strict=True)
        outputs = [expert(share) for expert, share in pairs if len(share) or self.run_idle]
        return x.flatten(0, 1).index_add(0, order, torch.cat(outputs)).view_as(x)


class Block(nn.Module):
    def __init__(self, attention: nn.Module, feed_forward: nn.Module) -> None:
        super().__init__()
        self.attention, self.feed_forward = attention, feed_forward

    def forward(self, x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return self.feed_forward(self.attention(x), tokens)


class Transformer(nn.Module):
    def __init__(self, kind: str, width: int, run_idle: bool) -> None:
        super().__init__()
        self.reentrant = kind == "reentrant"
        self.order = [2, 0, 3, 1] if kind == "misordered" else list(range(LAYERS))
        sparse = kind == "mixture of experts"
        parts = {
            "embedding": nn.Embedding(8 * width, width),
            "blocks": nn.ModuleList(
                Block(Attention(width), Experts(width, run_idle) if sparse else FeedForward(width))
                for _ in range(LAYERS)
            ),
            "head": nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width, bias=False)),
        }
        for name in reversed(parts) if kind == "misordered" else parts:
            self.add_module(name, parts[name])

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        tokens, targets = batch[:, :-1], batch[:, 1:]
        x = self.embedding(tokens)
        for block in map(self.blocks.__getitem__, self.order):
            if self.reentrant:
                x = checkpoint(block, x, tokens, use_reentrant=True)
            else:
                x = block(x, tokens)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def transformer(device: torch.device, kind: str, width: int, length: int) -> Workload:
    def build(run_idle: bool = False) -> nn.Module:
        torch.manual_seed(0)
        return Transformer(kind, width, run_idle).to(device)

    def batch(number: int) -> torch.Tensor:
        generator = generator_for(number)
        # Each microbatch reaches another half of the experts.
        reached = torch.randperm(EXPERTS, generator=generator)[: EXPERTS // 2]
        draw = functools.partial(torch.randint, size=(2, length + 1), generator=generator)
        return (EXPERTS * draw(width) + reached[draw(len(reached))]).to(device)

    if kind == "mixture of experts":
        return Workload(build, batch, True, functools.partial(build, run_idle=True))
    return Workload(build, batch)


@dataclass(frozen=True)
class GPT2Size:
    layers: int
    width: int
    heads: int
    vocabulary: int
    length: int
    sequences: int


class GPT2(nn.Module):
    def __init__(self, size: GPT2Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.length, size.width)
        self.blocks = nn.ModuleList(
            Block(Attention(size.width, size.heads), FeedForward(size.width))
            for _ in range(size.layers)
        )
        self.norm = nn.LayerNorm(size.width)
        for table in (self.embedding, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        tokens, targets = batch[:, :-1], batch[:, 1:]
        x = self.embedding(tokens) + self.positions.weight
        for block in self.blocks:
            x = block(x, tokens)
        logits = F.linear(self.norm(x), self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def gpt2(device: torch.device, size: GPT2Size) -> Workload:
    def build() -> nn.Module:
        torch.manual_seed(0)
        with device:
            return GPT2(size)

    def batch(number: int) -> torch.Tensor:
        shape = (size.sequences, size.length + 1)
        return torch.randint(size.vocabulary, shape, generator=generator_for(number)).to(device)

    return Workload(build, batch)


def split_model_argument(argument: str) -> tuple[Path, str]:
    file, _, function = argument.rpartition(":")
    if not (Path(file).is_file() and function.isidentifier()):
        raise ValueError(
            f"--model must be FILE.py:FUNCTION with a file that exists, not {argument}"
        )
    return Path(file).resolve(), function


def users_model(device: torch.device, argument: str) -> Workload:
    file, name = split_model_argument(argument)
    sys.path.append(str(file.parent))
    function = runpy.run_path(str(file)).get(name)
    if not callable(function):
        raise SystemExit(f"{file} has no function {name}.")

    def make() -> tuple[nn.Module, object]:
        torch.manual_seed(0)
        made = function(device)
        if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], nn.Module)):
            raise SystemExit(f"{name}(device) must return a module and a function for batches.")
        return made

    module, make_batch = make()

    def batch(number: int) -> object:
        torch.manual_seed(generator_for(number).initial_seed())
        return make_batch()

    unused = torch.zeros((), device=device)
    for number in range(8):
        module.zero_grad()
        module(batch(number)).backward()
        unused += any(p.requires_grad and p.grad is None for p in module.parameters())
    dist.all_reduce(unused)
    return Workload(lambda: make()[0], batch, bool(unused))
