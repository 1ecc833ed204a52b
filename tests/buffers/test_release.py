"""Freeing the buffer between training steps, for loops that also generate."""

import contextlib

import pytest
import torch
from support.oracle import ALL_SETUPS, Stack, Twins, batch, loss_of, wrap
from support.ranks import on_ranks
from support.stepping import BUILDERS, Lockstep, both_optimizers, fused, sharded_or_not


@on_ranks(2)
@both_optimizers
@sharded_or_not
def test_generating_and_training_by_turns(rank, kind, shard):
    module = Stack(dtype=torch.bfloat16)
    module.layers[0].requires_grad_(False)
    pair = Lockstep(rank, module, BUILDERS[kind], shard=shard, overlap_gather=shard)
    for step in range(4):
        pair.model.release_grad_buffer()
        assert pair.model.report().buffer_bytes == 0
        assert not any(hasattr(param, "main_grad") for param in module.parameters())
        with torch.inference_mode():
            assert torch.equal(pair.model(batch(rank)), pair.plain(batch(rank)))
            assert pair.model.report().buffer_bytes == 0
            # The other rank leaves it to the next forward.
            if rank.index == step % 2:
                pair.model.restore_grad_buffer()
        if step == 1:
            pair.model.requires_grad_(True), pair.plain.requires_grad_(True)
        pair.step(lambda model, step=step: loss_of(model(batch(rank, step))))
    pair.check()


@on_ranks(2)
@pytest.mark.parametrize("setup", ALL_SETUPS)
@pytest.mark.parametrize("sync", [False, True])
def test_it_is_refused_in_mid_accumulation_and_nothing_is_lost(rank, setup, sync):
    def program(model, step):
        with contextlib.nullcontext() if sync else model.no_sync():
            loss_of(model(batch(rank, step + 10))).backward()
        if model is twins.wrapped:
            with pytest.raises(RuntimeError, match=r"would lose the gradient of 'layers.0.weight'"):
                model.release_grad_buffer()
        loss_of(model(batch(rank, step))).backward()

    twins = Twins(rank, Stack(dtype=torch.bfloat16), setup)
    twins.train(program, 2, zeroing="in place")
    twins.wrapped.release_grad_buffer()
    assert all(param.grad is None for param in twins.wrapped.parameters())


@on_ranks(2)
def test_a_released_rank_still_serves_a_sync(rank):
    def program(model, step):
        if rank.index == 0 or step == 1:
            loss_of(model.module(batch(rank))).backward()
        model.finish_grad_sync()

    twins = Twins(rank, Stack())
    for step in range(2):
        kept = twins.wrapped.layers[0].weight.main_grad
        twins.wrapped.release_grad_buffer()
        twins.run(lambda model, step=step: program(model, step))
        twins.check()
        twins.zero()
        assert not kept.any()


@on_ranks(1)
def test_it_waits_for_every_optimizer(rank):
    model = wrap(Stack(2).to(rank.device))
    first, second = (
        fused(model.layers[0].parameters()),
        torch.optim.SGD(model.layers[1].parameters()),
    )
    loss_of(model(batch(rank))).backward()
    first.step()
    with pytest.raises(RuntimeError, match=r"'layers.1.weight'"):
        model.release_grad_buffer()
    second.step()
    model.release_grad_buffer()
