"""Measures what bf16 moments do to 2,000 steps of training, and fails if they miss the margin.

    python benchmarks/moments_error.py

A small transformer with bf16 weights learns a random Markov chain, from fresh samples. Each seed
draws the weights and the batches, and is run with fp32 moments, with bf16 ones, and with fp32 ones
that are rounded to the nearest bf16 after each step. Two more runs with fp32 moments show what
chance does: one has its masters' last bits changed, and the other has other batches.
"""

import argparse
import statistics
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

import gradbuf

VOCABULARY, CONTEXT, WIDTH, BATCH = 32, 16, 48, 16
STEPS, WARM_UP, WINDOW = 2000, 100, 100
# Of the loss with fp32 moments: for the mean of each window of steps, and for the held-out loss.
MARGIN = 0.005
WAYS = ("bf16", "bf16 to nearest", "fp32, last bits changed", "fp32, other batches")


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens[:, :-1]) + self.positions
        future = nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=x.dtype)
        for block in self.blocks:
            x = block(x, future, is_causal=True)
        return functional.cross_entropy(self.head(x).float().flatten(0, 1), tokens[:, 1:].flatten())


class Widened(nn.Module):
    """Has bf16 weights and gradients, and computes in fp32, which is far faster on most CPUs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.inner = module.bfloat16()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        wide = {name: param.float() for name, param in self.inner.named_parameters()}
        return torch.func.functional_call(self.inner, wide, tokens)


def samples(count: int, seed: int) -> torch.Tensor:
    """Each token depends on the two before it."""
    pairs, singles = torch.randn(2, *3 * [VOCABULARY], generator=torch.Generator().manual_seed(0))
    odds = (2 * pairs + 1.5 * (singles[0] + singles[1].unsqueeze(1))).softmax(-1)
    generator = torch.Generator().manual_seed(seed)
    tokens = list(torch.randint(VOCABULARY, (2, count), generator=generator))
    while len(tokens) <= CONTEXT:
        tokens.append(torch.multinomial(odds[tokens[-2], tokens[-1]], 1, generator=generator)[:, 0])
    return torch.stack(tokens, dim=1)


@dataclass
class Run:
    windows: torch.Tensor
    held_out: float
    second_moments: torch.Tensor


def train(way: str, seed: int) -> Run:
    torch.manual_seed(seed)
    model = gradbuf.DistributedDataParallel(Widened(Transformer()))
    dtype = torch.bfloat16 if way == "bf16" else torch.float32
    optimizer = gradbuf.optim.AdamW(model.parameters(), 3e-3, max_grad_norm=1, moments_dtype=dtype)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP, 1 - 0.9 * step / STEPS)
    )
    losses, batches = [], samples(STEPS * BATCH, 2 * seed + 2 + (way == "fp32, other batches"))
    for step, batch in enumerate(batches.split(BATCH)):
        loss = model(batch)
        loss.backward()
        losses.append(loss.item())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        for state in optimizer.state.values():
            if way == "bf16 to nearest":
                for key in ("exp_avg", "exp_avg_sq"):
                    state[key].copy_(state[key].bfloat16())
            elif way == "fp32, last bits changed":
                state["master_weight"].mul_(1 + 2**-23 * (-1) ** step)
    with torch.no_grad():
        held_out = model(samples(4096, 1)).item()
    squares = torch.cat([s["exp_avg_sq"].float().flatten() for s in optimizer.state.values()])
    return Run(torch.tensor(losses).view(-1, WINDOW).mean(1), held_out, squares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    plain = [train("fp32", seed) for seed in seeds]
    losses = ", ".join(f"{run.windows[0]:.3f} to {run.held_out:.3f}" for run in plain)
    print(f"fp32, from the first window to the held-out loss: {losses}", flush=True)
    worst = {}
    for way in WAYS:
        pairs = [(train(way, seed), plain[seed]) for seed in seeds]
        window = max(float((a.windows / b.windows - 1).abs().max()) for a, b in pairs)
        ends = [a.held_out / b.held_out - 1 for a, b in pairs]
        sizes = [float(a.second_moments.median() / b.second_moments.median()) for a, b in pairs]
        worst[way] = max(window, *map(abs, ends))
        print(
            f"{way}: held-out loss {', '.join(f'{end:+.2%}' for end in ends)}; worst window "
            f"{window:.2%}; median second moment x{statistics.mean(sizes):.2f}",
            flush=True,
        )
    if worst["bf16"] > MARGIN:
        raise SystemExit(f"bf16 moments are off by {worst['bf16']:.2%}, more than {MARGIN:.2%}.")


if __name__ == "__main__":
    main()
