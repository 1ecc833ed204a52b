"""Contrastive training on a large batch that is replayed in chunks, in fp16 with a loss scale.

    torchrun --standalone --nproc-per-node 2 examples/gradient_caching.py

One encoder learns to match two noisy views of a vector, among the views of all ranks.
"""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn

import gradbuf

WIDTH, SIGNAL, BATCH, CHUNK = 32, 8, 64, 16


def views(device: torch.device) -> torch.Tensor:
    """Two for each example. They share their first SIGNAL features."""
    pairs = torch.randn(2, BATCH, WIDTH, device=device)
    pairs[1, :, :SIGNAL] = pairs[0, :, :SIGNAL]
    return pairs.flatten(0, 1).half()


def contrastive_loss(embeddings: torch.Tensor) -> torch.Tensor:
    """Of all ranks' examples. Its gradient reaches only this rank's embeddings."""
    parts = [torch.empty_like(embeddings) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, embeddings.detach())
    parts[dist.get_rank()] = embeddings
    unit = nn.functional.normalize(torch.stack(parts).float(), dim=-1)
    left, right = (side.flatten(0, 1) for side in unit.chunk(2, dim=1))
    matches = torch.arange(len(left), device=left.device)
    return nn.functional.cross_entropy(10 * left @ right.T, matches)


def main(steps: int = 40) -> list[float]:
    device = torch.device("cpu")
    if dist.get_backend() == "nccl":
        device = torch.device("cuda", torch.cuda.current_device())
    torch.manual_seed(dist.get_rank())
    encoder = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    model = gradbuf.DistributedDataParallel(encoder.to(device, torch.float16))
    optimizer = gradbuf.optim.AdamW(model.parameters(), lr=0.02, loss_scale="dynamic", shard=True)

    losses = []
    for step in range(1, steps + 1):
        chunks = views(device).split(CHUNK)
        with torch.no_grad():
            embeddings = torch.cat([model(chunk) for chunk in chunks])
        loss = contrastive_loss(embeddings.requires_grad_())
        # The ranks' gradients are parts of one sum, and the wrapper takes their mean.
        optimizer.scaler.scale(loss * dist.get_world_size()).backward()

        for chunk, cached in zip(chunks, embeddings.grad.split(CHUNK), strict=True):
            with contextlib.nullcontext() if chunk is chunks[-1] else model.no_sync():
                model(chunk).backward(cached)
        optimizer.step()
        optimizer.zero_grad()

        losses.append(loss.item())
        if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step:>3}  loss {losses[-1]:.3f}  syncs {model.report().syncs}")
    return losses


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    main()
    dist.destroy_process_group()
