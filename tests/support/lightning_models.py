"""A small model with heads that go unused, and what the tests of Trainer and Fabric share."""

import functools
import logging

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from torch import nn

import gradbuf

STEPS = 20
# Norms are summed in another order, and gradbuf's AdamW rounds differently from torch's. Each costs
# a few units in the last place of fp32 a step, 6e-8 for these weights. A step moves one by 1e-2.
ROUNDING = 2e-6

for _name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(_name).setLevel(logging.ERROR)


class StartedRanks(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


class Heads(nn.Module):
    """One head is never used, and the others differ by rank and batch."""

    def __init__(self, autocast=True):
        super().__init__()
        torch.manual_seed(dist.get_rank())
        self.autocast = autocast
        self.trunk = nn.Sequential(nn.Linear(6, 24), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(24, 3) for _ in range(4))

    def forward(self, x, number):
        if not self.autocast and torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self.forward(x.float(), number)
        head = self.heads[number * (dist.get_rank() + 1) % 3]
        return (head(self.trunk(x)) - x[:, :3]).float().square().mean()


def batch(number):
    generator = torch.Generator().manual_seed(2 * number + dist.get_rank())
    return torch.randn(5, 6, generator=generator, dtype=torch.float32)


def sgd(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9)


def our_sgd(params, **options):
    return gradbuf.optim.MixedPrecisionOptimizer(sgd(params), **options)


# Each with the optimizer of torch's that it must agree with.
_adamw = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-4)
_our_adamw = functools.partial(gradbuf.optim.AdamW, lr=0.01, eps=1e-4)
OPTIMIZERS = {
    "stock": (sgd, sgd),
    "whole": (our_sgd, sgd),
    "sharded": (functools.partial(our_sgd, shard=True), sgd),
    "whole_adamw": (_our_adamw, _adamw),
    "sharded_adamw": (functools.partial(_our_adamw, shard=True), _adamw),
    "overlapped_adamw": (functools.partial(_our_adamw, shard=True, overlap_gather=True), _adamw),
}


def optimizer_named(name, **options):
    return functools.partial(OPTIMIZERS[name][0], **options)


def counterpart(name):
    return OPTIMIZERS[name][1]


def grad_scaler():
    return torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=6)


def weights(module):
    return torch.cat([param.detach().flatten().float() for param in module.parameters()])


def assert_agree(rank, ours, theirs, tolerance=0.0):
    ours, theirs = weights(ours), weights(theirs)
    rank.assert_same_everywhere([ours])
    assert ours.isfinite().all()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def assert_same_state(ours, theirs, tolerance=0.0):
    assert ours["state"]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=tolerance)
