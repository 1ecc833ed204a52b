"""Steps a gradbuf optimizer beside an optimizer of torch's that has fp32 masters."""

import copy
import functools

import pytest
import torch

import gradbuf
from gradbuf.optim._state import MASTER
from support.oracle import Unwrapped, batch, loss_of, wrap

LR = 0.01


def fused(params, **options):
    return gradbuf.optim.AdamW(params, lr=LR, **options)


def mixed(params, inner=None, **options):
    inner = inner or functools.partial(torch.optim.AdamW, lr=LR)
    return gradbuf.optim.MixedPrecisionOptimizer(inner(params), **options)


BUILDERS = {"fused": fused, "mixed": mixed}
both_optimizers = pytest.mark.parametrize("kind", BUILDERS)
sharded_or_not = pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])


def loss_at(rank, step, route=None):
    return lambda model: loss_of(model(batch(rank, step), route))


def train(rank, model, optimizer, steps):
    for step in steps:
        optimizer.scale_loss(loss_at(rank, step)(model)).backward()
        optimizer.step()
        optimizer.zero_grad()


def masters_of(optimizer):
    """Collective. The fp32 value of each parameter, whole."""
    state = optimizer.full_state_dict()["state"]
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [
        state.get(index, {}).get(MASTER, param.detach()).to(param.device, torch.float32)
        for index, param in enumerate(params)
    ]


def snapshot(model, optimizer):
    """Collective. Everything that a step or a load may change, whole."""
    return copy.deepcopy(model.state_dict()), optimizer.full_state_dict()["state"]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


class Lockstep:
    """The oracle's gradients come from plain autograd at the wrapped model's own weights.

    So the two optimizers see the same gradients, and rounding cannot send them different ways.
    """

    def __init__(self, rank, module, build, reference=None, setup="plain", wrapping=(), **options):
        module = module.to(rank.device)
        self.plain = Unwrapped(copy.deepcopy(module))
        self.model = wrap(module, setup, **dict(wrapping))
        self.masters = [param.detach().float().clone() for param in module.parameters()]
        self.reference = (reference or functools.partial(torch.optim.AdamW, lr=LR))(self.masters)
        self.optimizer = build(self.model.parameters(), **options)
        self._options = options
        self._rank = rank
        self.steps = 0

    def step(self, loss_of_model, **options):
        """Returns what the optimizer's step() does."""
        for model in (self.model, self.plain):
            if (loss := loss_of_model(model)) is not None:
                self.optimizer.scale_loss(loss).backward()
        return self.finish_step(**options)

    def finish_step(self, **options):
        scale = self.optimizer.scaler.get_scale()
        result = self.optimizer.step(**options)
        self.optimizer.zero_grad()
        for master, mean in zip(self.masters, self.gradients(), strict=True):
            zeros = torch.zeros_like(master) if self._options.get("unused_as_zero") else None
            master.grad = zeros if mean is None else (mean / scale).float()
        self.plain.totals.clear()
        limit = self._options.get("max_grad_norm") or float("inf")
        norm = torch.nn.utils.clip_grad_norm_(self.masters, limit)
        assert self.optimizer.step_skipped == (not norm.isfinite())
        if norm.isfinite():
            torch.testing.assert_close(self.optimizer.grad_norm, norm, rtol=1e-5, atol=0)
            self.reference.step()
            self.steps += 1
        self.copy_weights()
        return result

    def gradients(self):
        return [None if mean is None else mean[0] for mean in self.plain.means()]

    @torch.no_grad()
    def copy_weights(self):
        for twin, param in zip(self.plain.parameters(), self.model.parameters(), strict=True):
            twin.copy_(param)

    def check(self, update_error=1e-4):
        """Returns the largest error, as a share of what is allowed."""
        worst = 0.0
        params = list(self.model.parameters())
        for param, ours, theirs in zip(
            params, masters_of(self.optimizer), self.masters, strict=True
        ):
            assert torch.equal(param, ours.to(param.dtype))
            # A step rounds a weight twice on each side, each time by up to 2^-24 of it. The update
            # itself, about lr, comes through a dozen roundings and a gradient that may cancel.
            allowed = self.steps * (2**-22 * theirs.abs() + update_error * LR)
            error = (ours - theirs).abs()
            assert (error <= allowed).all(), f"off by {error.max()}"
            worst = max([worst, *(error / allowed).nan_to_num().flatten().tolist()])
        self._rank.assert_same_everywhere(params)
        return worst
