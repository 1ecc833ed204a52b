"""A gradient is unscaled exactly once, and by the scale that its backward had."""

import functools

import pytest
import torch
from support.oracle import wrap
from support.ranks import on_ranks
from support.split_model import groups_for
from support.stepping import mixed, sharded_or_not
from torch import nn

sgd = functools.partial(mixed, inner=functools.partial(torch.optim.SGD, lr=2**-6))


def ones(rank, dtype=torch.float32):
    return nn.ParameterDict({name: torch.ones(4, dtype=dtype) for name in "ab"}).to(rank.device)


@on_ranks(1, 2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("meeting", ["built first", "built last", "added", "unfrozen", "rewrapped"])
def test_unscaling_in_the_step_that_first_meets_a_weight(rank, dtype, meeting):
    module = ones(rank, dtype)
    weight = module["a"].requires_grad_(meeting != "unfrozen")
    model = None if meeting == "built first" else wrap(module)
    if meeting != "built last":
        optimizer = sgd([module["b"]] + [weight] * (meeting != "added"), loss_scale=1024.0)
    if meeting in ("built first", "rewrapped"):
        model = wrap(module)
    weight.requires_grad_()
    if meeting == "built last":
        (weight.float().sum() * 1024).backward()
        optimizer = sgd(model.parameters(), loss_scale=1024.0)
        optimizer.scale_loss(torch.zeros(()))
    else:
        optimizer.scale_loss(weight.float().sum()).backward()
    if meeting == "added":
        optimizer.add_param_group({"params": [weight]})
    optimizer.scaler.unscale_(optimizer)
    assert (weight.grad == 1).all()
    optimizer.step()
    assert (weight == 1 - 2**-6).all()


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_unscaling_after_a_backward_that_made_a_graph(rank):
    model = wrap(ones(rank))
    weight = model.module["a"]
    optimizer = sgd(model.parameters(), loss_scale=1024.0)
    optimizer.scale_loss(weight.square().sum() / 2).backward(create_graph=True)
    optimizer.scaler.unscale_(optimizer)
    optimizer.step()
    assert (weight == 1 - 2**-6).all()
    optimizer.zero_grad()


@on_ranks(2)
@sharded_or_not
@pytest.mark.parametrize("scales", [(8.0, 64.0), ("dynamic", None)], ids=str)
def test_two_optimizers_scale_their_own_backwards(rank, shard, scales):
    model = wrap(ones(rank))
    pairs = [
        (sgd([weight], loss_scale=scale, shard=shard), weight)
        for weight, scale in zip(model.parameters(), scales, strict=True)
    ]
    for step in (1, 2):
        for optimizer, weight in pairs:
            optimizer.scale_loss(weight.sum()).backward()
        for optimizer, weight in pairs:
            optimizer.step()
            assert (weight == 1 - step * 2**-6).all()
        model.zero_grad()


@on_ranks(2)
def test_a_backward_with_the_other_optimizers_scale(rank):
    model = wrap(ones(rank))
    a, b = model.parameters()
    first, second = sgd([a], loss_scale=8.0), sgd([b], loss_scale=64.0)
    second.scale_loss(b.sum()).backward()
    first.scale_loss(a.sum() + b.sum()).backward()
    first.step()
    with pytest.raises(RuntimeError, match="scaled by another optimizer"):
        second.step()
    assert (b == 1).all()


@on_ranks(1)
def test_a_scaled_backward_reaches_another_optimizers_wrapper(rank):
    models = [wrap(ones(rank)) for _ in range(2)]
    a, b = (model.module["a"] for model in models)
    scaling, plain = sgd([a], loss_scale=1024.0), sgd([b])
    scaling.scale_loss((a * b).sum()).backward()
    with pytest.raises(RuntimeError, match="scaled by another optimizer"):
        plain.step()
    plain.zero_grad()
    b.sum().backward()
    for optimizer in (scaling, plain):
        optimizer.step()
    assert (a == 1 - 2**-6).all() and torch.equal(a, b)


@on_ranks(2)
def test_one_rank_never_scales(rank):
    model = wrap(ones(rank))
    optimizer = sgd(model.parameters(), loss_scale=8.0)
    loss = model.module["a"].sum()
    (loss if rank.index else optimizer.scale_loss(loss)).backward()
    with pytest.raises(RuntimeError, match="never scaled"):
        optimizer.step()


@on_ranks(2)
def test_one_stage_builds_its_optimizer_anew(rank):
    model = wrap(ones(rank), parallel_groups=groups_for(pipeline=2))
    weight = model.module["a"]
    for step in range(1, 4):
        if step == 1 or rank.index == 0:
            optimizer = sgd([weight], loss_scale=8.0)
        optimizer.scale_loss(weight.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert (weight == 1 - step * 2**-6).all()
