"""Trains a small transformer with one encoder and two decoders on real text.

The encoder reads a passage. One decoder continues it, and the other writes the text before it,
backwards. Each rank picks its decoder anew at every step, so each leaves other parameters unused.

    python examples/two_decoders.py [--text FILE] [--steps N] [--ranks N]

starts a rank on every GPU, or two on the CPU. It also runs under torchrun.
"""

import argparse
import os
import random
import sys
import time
from pathlib import Path
from pydoc_data import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import run as torchrun

import gradbuf

WIDTH, HEADS, LAYERS, LENGTH, BATCH = 96, 4, 2, 32, 16
DECODERS = ("after", "before")


class TwoDecoders(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shape = {
            "dim_feedforward": 4 * WIDTH,
            "dropout": 0.0,
            "batch_first": True,
            "norm_first": True,
        }
        self.positions = nn.Parameter(0.1 * torch.randn(LENGTH, WIDTH))
        self.bytes = nn.Embedding(256, WIDTH)
        self.encoder = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, HEADS, **shape) for _ in range(LAYERS))
        )
        self.decoders = nn.ModuleDict(
            {
                name: nn.TransformerDecoder(
                    nn.TransformerDecoderLayer(WIDTH, HEADS, **shape), LAYERS, nn.LayerNorm(WIDTH)
                )
                for name in DECODERS
            }
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, passage: torch.Tensor, written: torch.Tensor, decoder: str) -> torch.Tensor:
        memory = self.encoder(self.bytes(passage) + self.positions)
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH, memory.device, memory.dtype)
        states = self.decoders[decoder](
            self.bytes(written) + self.positions, memory, causal, tgt_is_causal=True
        )
        return self.head(states)


def read_text(path: Path | None) -> bytes:
    """By default the language reference that ships with Python."""
    try:
        text = path.read_bytes() if path else "\n".join(topics.topics.values()).encode()
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    if len(text) <= 2 * LENGTH:
        sys.exit(f"{path} has {len(text)} bytes, and training needs more than {2 * LENGTH}.")
    return text


def sample(text: torch.Tensor, decoder: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    spans = text.unfold(0, 2 * LENGTH, 1)
    spans = spans[torch.randint(len(spans), (BATCH,))].long()
    if decoder == "before":
        spans = spans.flip(1)
    return spans[:, :LENGTH], spans[:, LENGTH - 1 : -1], spans[:, LENGTH:]


def train(text: bytes, steps: int) -> None:
    device = torch.device("cpu")
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        index = int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()
        device = torch.device(accelerator.type, index)
        torch.accelerator.set_device_index(index)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    random.seed(rank)
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)

    model = gradbuf.DistributedDataParallel(TwoDecoders().to(device), bucket_cap_mb=0.5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    if rank == 0:
        count = sum(param.numel() for param in model.parameters())
        print(f"{count:,} parameters, {len(text):,} bytes of text, {world} {device.type} rank(s)")
        print(f"kernel back end: {model.report().kernel}", flush=True)

    started = time.monotonic()
    for step in range(1, steps + 1):
        decoder = random.choice(DECODERS)
        passage, written, target = sample(data, decoder)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            logits = model(passage, written, decoder)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), target.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        if rank == 0 and (step in (1, steps) or step % max(1, steps // 10) == 0):
            buckets = model.report().buckets
            print(
                f"step {step:>4}/{steps}  loss {loss.item():.3f}  decoder {decoder:<6}  "
                f"{sum(bucket.left_early for bucket in buckets)}/{len(buckets)} buckets left "
                f"before backward ended  {time.monotonic() - started:5.1f} s",
                flush=True,
            )

    # Equal weights at the end show that every rank had the same gradients at every step.
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    reference = weights.clone()
    dist.broadcast(reference, 0)
    if not torch.equal(weights, reference):
        sys.exit(f"Rank {rank}'s weights differ from rank 0's.")
    dist.barrier()
    if rank == 0:
        print(f"\n{model.report()}\nAll ranks hold identical weights.")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=torch.accelerator.device_count() or 2)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.ranks) < 1:
        parser.error("--steps and --ranks must be positive")
    text = read_text(arguments.text)
    if "RANK" in os.environ:
        train(text, arguments.steps)
    else:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        local = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={arguments.ranks}"]
        torchrun.main([*local, *sys.argv])


if __name__ == "__main__":
    main()
