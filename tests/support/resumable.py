"""An awkward model to save and load, and what the checkpoint tests do with it."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from gradbuf import load_checkpoint, save_checkpoint
from gradbuf.optim import DynamicLossScale
from support.oracle import WIDTH, Stack, batch, loss_of, wrap
from support.stepping import (
    BUILDERS,
    assert_identical,
    snapshot,
)


class Net(Stack):
    def __init__(self):
        super().__init__(4, torch.bfloat16)
        self.layers[1].weight = self.layers[0].weight
        self.layers[2].half()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.kernel = nn.Parameter(
            torch.randn(9, 5, 3, 3).to(torch.bfloat16, memory_format=torch.channels_last)
        )
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.zeros(0, 2))
        self.unused = nn.Parameter(torch.randn(3))

    def forward(self, x, route=None):
        rest = self.kernel.float().sin().mean() + self.scalar + self.empty.sum()
        return self.norm(super().forward(x, route)) + rest * x


def build(rank, kind="fused", shard=True, seed=0, bucket_cap_mb=0.002, module=Net, **wrapping):
    torch.manual_seed(seed)
    model = wrap(module().to(rank.device), bucket_cap_mb=bucket_cap_mb, **wrapping)
    policy = DynamicLossScale(initial=4, growth_interval=2)
    options = {"shard": shard, "overlap_gather": shard, "loss_scale": policy, "max_grad_norm": 0.1}
    return model, BUILDERS[kind](model.parameters(), **options)


def train(rank, model, optimizer, steps):
    for step in steps:
        output = nn.functional.dropout(model(batch(rank, step), [0, 1, 2 + step % 2]))
        optimizer.scale_loss(loss_of(output)).backward()
        optimizer.step()
        optimizer.zero_grad()


def on_cpu(tree):
    # Tensors would go through the pipe as shared memory.
    return tree_map_only(torch.Tensor, lambda t: (str(t.dtype), t.tolist()), tree)


def pass_on(rank, source, target, **options):
    model, optimizer = build(rank, seed=rank.world, **options)
    if source is None:
        train(rank, model, optimizer, range(3))
    else:
        assert load_checkpoint(source, model, optimizer) == 0
    save_checkpoint(target, model, optimizer, extra=rank.index)
    return on_cpu(snapshot(model, optimizer)), optimizer._gradients.scale.saved()


def refuses(rank, folder, message, **options):
    model, optimizer = build(rank, seed=7, **options)
    train(rank, model, optimizer, [0])
    before = snapshot(model, optimizer)
    with pytest.raises(RuntimeError, match=f"{message}.*Nothing was loaded"):
        load_checkpoint(folder, model, optimizer)
    assert_identical(snapshot(model, optimizer), before)
