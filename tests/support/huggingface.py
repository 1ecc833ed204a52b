"""What the tests of Accelerate and the Trainer share. Only their ranks import this."""

import contextlib
import os
from unittest import mock

import accelerate as host
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState

import gradbuf
from gradbuf.integrations.accelerate import Accelerator

ours, theirs = Accelerator, host.Accelerator
LR = 0.01
# Adam divides by the gradient's size. This keeps it from blowing up the rounding noise in a
# gradient that is zero in exact arithmetic, such as that of an attention key's bias.
EPS = 1e-4


def forget_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextlib.contextmanager
def launched(rank, **variables):
    """The environment that torchrun would give this rank, with no state from other tests."""
    variables |= {"RANK": rank.index, "LOCAL_RANK": rank.index, "WORLD_SIZE": rank.world}
    variables |= {"LOCAL_WORLD_SIZE": rank.world, "OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        forget_state()
        try:
            yield
        finally:
            forget_state()
    dist.barrier()


def build_optimizer(kind, params, **options):
    if kind == "stock":
        return torch.optim.AdamW(params, lr=LR, eps=EPS)
    if kind == "mixed":
        inner = build_optimizer("stock", params)
        return gradbuf.optim.MixedPrecisionOptimizer(inner, shard=True, **options)
    options |= {"shard": kind != "whole", "overlap_gather": kind == "overlapped"}
    return gradbuf.optim.AdamW(params, lr=LR, eps=EPS, **options)


def use_fp16(accelerator, scale):
    """Accelerate does this itself, but only on a GPU."""
    assert accelerator.mixed_precision == "fp16"
    accelerator.native_amp = True
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=7)


def weights(model):
    return torch.cat([param.detach().float().flatten() for param in model.parameters()])


def assert_agree(rank, found, expected, exactly):
    """With a stock optimizer the arithmetic is torch's, since halving is exact on two ranks.

    gradbuf's optimizers round the norm and the update differently. That is about 1e-7 of a weight
    at each of 20 steps, for weights near 1, and a wrong step would move one by about LR.
    """
    rank.assert_same_everywhere([found])
    torch.testing.assert_close(found, expected, rtol=0, atol=0 if exactly else 5e-6)
