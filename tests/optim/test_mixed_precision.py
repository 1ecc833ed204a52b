"""MixedPrecisionOptimizer around optimizers other than AdamW."""

import functools

import pytest
import torch
from support.oracle import Stack, batch, loss_of, wrap
from support.ranks import on_ranks
from support.stepping import LR, Lockstep, fused, mixed
from torch import optim

import gradbuf
from gradbuf.optim import MixedPrecisionOptimizer
from gradbuf.optim._inner import _ELEMENTWISE


def train(rank, pair):
    for step in range(3):
        pair.step(lambda model, step=step: loss_of(model(batch(rank, step))))
    pair.check()


@on_ranks(3)
@pytest.mark.parametrize("name", [cls.__name__ for cls in _ELEMENTWISE])
def test_every_optimizer_that_may_be_sharded(rank, name):
    options = {"SGD": {"momentum": 0.9}, "Adagrad": {"initial_accumulator_value": 0.5}}
    inner = functools.partial(getattr(optim, name), lr=LR, **options.get(name, {}))
    build = functools.partial(mixed, inner=inner)
    train(rank, Lockstep(rank, Stack(2, torch.bfloat16), build, inner, shard=True))


class MuonAndAdamW:
    def __init__(self, params):
        params = list(params)
        # Registration order is weight, bias, so the groups keep it: one matrix, then the rest.
        self.parts = [optim.Muon(params[:1], lr=LR), optim.AdamW(params[1:], lr=LR)]

    def step(self):
        for part in self.parts:
            part.step()


@on_ranks(2)
def test_muon_and_adamw_share_a_norm_and_a_scale(rank):
    def build(params, **options):
        return MixedPrecisionOptimizer(MuonAndAdamW(params).parts, **options)

    module = Stack(2, torch.bfloat16)
    train(rank, Lockstep(rank, module, build, MuonAndAdamW, loss_scale=16, max_grad_norm=100))


@on_ranks(2)
def test_the_result_is_megatrons_and_main_grad_is_not_copied(rank):
    seen = []

    class Spy(optim.SGD):
        def step(self):
            seen.extend(
                (p.dtype, p.shape, p.grad.data_ptr()) for p in self.param_groups[0]["params"]
            )

    model = wrap(Stack(1, torch.bfloat16).to(rank.device))
    inner = Spy(model.parameters())
    optimizer = MixedPrecisionOptimizer(inner, loss_scale=4)
    layer = model.layers[0]
    optimizer.scale_loss(layer.weight[0].sum() * 2 + layer.bias[:4].sum()).backward()
    assert optimizer.step() == (True, 6.0, 56 + 4)
    assert seen == [(torch.float32, p.shape, p.main_grad.data_ptr()) for p in layer.parameters()]
    inner.zero_grad()
    assert layer.weight.grad is None


@on_ranks(1)
def test_a_scheduler_on_the_inner_optimizer(rank):
    model = wrap(Stack(1).to(rank.device))
    inner = optim.SGD(model.parameters(), lr=1)
    scheduler = optim.lr_scheduler.ExponentialLR(inner, 0.5)
    optimizer = MixedPrecisionOptimizer(inner)
    optimizer.load_state_dict(optimizer.state_dict())
    bias = model.layers[0].bias
    bias.data.zero_()
    for _ in range(3):
        bias.sum().backward()
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
    assert (bias == -1.75).all()


@on_ranks(1)
def test_misuse_is_refused_by_name(rank):
    model = wrap(Stack(1).to(rank.device))
    params = list(model.parameters())
    for inner, options, message in [
        (optim.LBFGS(params), {}, "cannot run LBFGS"),
        (fused(params), {}, "has fp32 masters already"),
    ]:
        with pytest.raises(ValueError, match=message):
            MixedPrecisionOptimizer(inner, **options)
    with pytest.raises(TypeError, match="not a Parameter"):
        MixedPrecisionOptimizer(params)
    inner = optim.SGD(params)
    optimizer = MixedPrecisionOptimizer(inner)
    for use in (inner.step, inner.state_dict, lambda: inner.load_state_dict({})):
        with pytest.raises(RuntimeError, match="load through the MixedPrecisionOptimizer"):
            use()
    with pytest.raises(ValueError, match="decoupled_weight_decay=False"):
        mixed(params).load_state_dict(optim.Adam(params, weight_decay=0.1).state_dict())
    model.double()
    model(batch(rank)).sum().backward()
    with pytest.raises(ValueError, match=r"has become torch\.float64"):
        optimizer.step()
    inner.add_param_group({"params": torch.zeros(1)})
    with pytest.raises(RuntimeError, match="add groups through the MixedPrecisionOptimizer"):
        optimizer.step()


class Counting(optim.Optimizer):
    """Has per-element state under a name of torch's counters, and state of no parameter."""

    def __init__(self, params):
        super().__init__(params, {"lr": LR})

    def step(self):
        self.state["steps"] = self.state.get("steps", 0) + 1
        for param in self.param_groups[0]["params"]:
            mu = self.state[param].setdefault("mu", torch.zeros_like(param))
            param.data.sub_(mu.add_(param.grad), alpha=LR / self.state["steps"])


@on_ranks(2)
def test_an_optimizer_of_the_users_own_is_sharded_and_saved(rank, tmp_path):
    build = functools.partial(mixed, inner=Counting, elementwise=True, shard=True)
    pair = Lockstep(rank, Stack(2, torch.bfloat16), build, Counting)
    train(rank, pair)
    gradbuf.save_checkpoint(tmp_path, pair.model, pair.optimizer)
    pair.optimizer = build(pair.model.parameters())
    gradbuf.load_checkpoint(tmp_path, pair.model, pair.optimizer)
    train(rank, pair)
