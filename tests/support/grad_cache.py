"""The calls that the GradCache library makes on its models and its scaler. It has no package."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn


def cached_step(models, batches, chunk_size, loss_fn, no_sync_except_last, scaler, autocast=False):
    def precision():
        return torch.autocast(batches[0].device.type, torch.float16, enabled=autocast)

    if no_sync_except_last:
        assert all(isinstance(model, nn.parallel.DistributedDataParallel) for model in models)
    towers = [(model, x.split(chunk_size)) for model, x in zip(models, batches, strict=True)]
    with torch.no_grad(), precision():
        embeddings = [torch.cat(list(map(model, chunks))) for model, chunks in towers]
    with precision():
        loss = loss_fn(*(embedding.requires_grad_() for embedding in embeddings))
    (scaler.scale(loss) if scaler else loss).backward()

    for (model, chunks), embedding in zip(towers, embeddings, strict=True):
        for chunk, cached in zip(chunks, embedding.grad.split(chunk_size), strict=True):
            local = no_sync_except_last and chunk is not chunks[-1]
            with model.no_sync() if local else contextlib.nullcontext():
                with precision():
                    replayed = model(chunk)
                replayed.flatten().dot(cached.flatten()).backward()


def contrastive(queries, passages):
    scores = queries.float() @ passages.float().T
    return nn.functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def gathered(queries, passages):
    """Every rank has the whole loss, and the gradient through its own embeddings alone.

    The mean over the ranks then needs the factor.
    """

    def everyones(mine):
        parts = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, mine.detach())
        parts[dist.get_rank()] = mine
        return torch.cat(parts)

    return contrastive(everyones(queries), everyones(passages)) * dist.get_world_size()
