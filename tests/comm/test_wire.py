"""What travels between the ranks: by which route, and in 16 bits with fp32 for every sum."""

import pytest
import torch
from support.oracle import Stack, batch, loss_of, owned, wrap
from support.ranks import on_ranks
from support.stepping import fused, sharded_or_not
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

WIRES = [torch.bfloat16, torch.float16]


def reduce(rank, grads, setup, shard, **options):
    params = nn.ParameterList(torch.zeros_like(grad) for grad in grads)
    model = wrap(params, setup, **options)
    if shard:
        fused(model.parameters(), shard=True)
    sum((param * grad).sum() for param, grad in zip(params, grads, strict=True)).backward()
    return model


@on_ranks(2, 3)
@sharded_or_not
def test_buckets_on_both_sides_of_the_size_that_changes_gloos_route(rank, shard):
    numels = [5, 2**17 - 2**10, 2**17 + 1, 2**18, 2**18 + 1, 2**19, *6 * [700]]
    params = nn.ParameterList(torch.zeros(numel, device=rank.device) for numel in numels)
    model = wrap(params, bucket_cap_mb=0.001)
    optimizer = fused(model.parameters(), shard=shard)
    for step in range(3):
        grads = [rank.randn(numel, seed=step * 100 + i) for i, numel in enumerate(numels)]
        optimizer.zero_grad()
        torch.autograd.backward(list(params), grads)
        for param, grad in zip(params, grads, strict=True):
            mean = torch.stack(rank.gather(grad)).double().mean(0).float()
            torch.testing.assert_close(owned(param, param.main_grad), owned(param, mean))
        rank.assert_same_everywhere([] if shard else [param.main_grad for param in params])
        optimizer.step()
        rank.assert_same_everywhere(params)


@on_ranks(1, 2, 4)
@pytest.mark.parametrize("setup", ["plain", "late"])
@pytest.mark.parametrize("wire", WIRES)
@sharded_or_not
def test_each_value_is_rounded_once_and_the_mean_once_more(rank, setup, wire, shard):
    grads = [rank.randn(numel, seed=numel) for numel in (5, 700, 0, 3000)]
    model = reduce(rank, grads, setup, shard, wire_dtype=wire)
    for param, grad in zip(model.parameters(), grads, strict=True):
        if grad.numel():
            sent = torch.stack(rank.gather(grad)).div(rank.world).to(wire)
            # Sums of so few 16-bit values are exact in fp32 unless they differ hugely in size.
            mean = sent.double().sum(0).float()
            mean = mean if shard else mean.to(wire).float()
            torch.testing.assert_close(
                owned(param, param.main_grad), owned(param, mean), rtol=2**-22, atol=0
            )
    rank.assert_same_everywhere(
        [] if shard else [p.main_grad for p in model.parameters() if p.numel()]
    )


@on_ranks(4)
def test_small_gradients_survive_that_a_16_bit_sum_would_lose(rank):
    grad = torch.full(
        (512,), 1 if rank.index == 0 else 2**-9, dtype=torch.float32, device=rank.device
    )
    model = reduce(rank, [grad], "plain", True, wire_dtype=torch.bfloat16)
    (param,) = model.parameters()
    assert (owned(param, param.main_grad) == (1 + 3 * 2**-9) / 4).all()


@on_ranks(3)
@pytest.mark.parametrize("setup", ["plain", "late"])
@sharded_or_not
def test_irregular_steps_stay_within_the_rounding(rank, setup, shard):
    module = Stack().to(rank.device)
    twin = Stack().to(rank.device)
    twin.load_state_dict(module.state_dict())
    exact, narrow = wrap(twin), wrap(module, setup, wire_dtype=torch.bfloat16)
    if shard:
        fused(narrow.parameters(), shard=True)
    for step in range(4):
        for model in (exact, narrow):
            if rank.index != step:
                route = [0, 1 + (step + rank.index) % 4] + [5] * (1 + step)
                loss_of(model(batch(rank, step), route, reentrant=True)).backward()
            model.finish_grad_sync()
        for ours, theirs in zip(narrow.parameters(), exact.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None)
            error = owned(ours, ours.main_grad - theirs.main_grad).abs()
            # Ranks' gradients may cancel, so this is relative to the tensor's largest.
            assert (error <= 2**-6 * theirs.main_grad.abs().max()).all()
        exact.zero_grad(), narrow.zero_grad()


@on_ranks(2)
def test_only_a_devices_library_gets_larger_buckets(rank):
    params = nn.ParameterList(torch.zeros(2**18, device=rank.device) for _ in range(3))
    on_device = "gloo" not in torch.distributed.get_backend_config()
    assert len(wrap(params, bucket_cap_mb=None).report().buckets) == (1 if on_device else 3)
    assert len(wrap(params, bucket_cap_mb=25).report().buckets) == 3


@on_ranks(2)
def test_what_is_refused(rank):
    with pytest.raises(ValueError, match="wire_dtype must be"):
        wrap(Stack().to(rank.device), wire_dtype=torch.int8)
    with pytest.raises(RuntimeError, match=r"rank 1 has wire_dtype=torch\.float16"):
        wrap(Stack().to(rank.device), wire_dtype=WIRES[rank.index])
    model = wrap(Stack().to(rank.device), wire_dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="leave out wire_dtype"):
        model.register_comm_hook(None, default_hooks.allreduce_hook)
