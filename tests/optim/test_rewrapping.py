"""An optimizer that is kept goes on with a new wrapper as if nothing had happened."""

import pytest
import torch
from support.oracle import Stack, wrap
from support.ranks import on_ranks
from support.stepping import (
    BUILDERS,
    Lockstep,
    both_optimizers,
    fused,
    loss_at,
    sharded_or_not,
    train,
)


@on_ranks(2, 3)
@both_optimizers
@sharded_or_not
def test_other_buckets_and_other_frozen_parameters(rank, kind, shard):
    run = Lockstep(rank, Stack(3, torch.bfloat16), BUILDERS[kind], shard=shard)
    for step, (cap, trains) in enumerate([(1, True), (0.0001, False), (1, True), (0.001, True)]):
        run.step(loss_at(rank, step))
        for model in (run.model, run.plain):
            model.module.layers[1].requires_grad_(trains)
        run.model = wrap(run.model.module, bucket_cap_mb=cap)
    run.step(loss_at(rank, 9))
    run.check()


@on_ranks(2)
@both_optimizers
def test_join_comes_before_the_first_step(rank, kind):
    model = wrap(Stack(2).to(rank.device))
    optimizer = BUILDERS[kind](model.parameters())
    model = wrap(model.module)
    with model.join():
        train(rank, model, optimizer, range(1 - rank.index))
    train(rank, model, optimizer, [1])
    assert all(state["step"] == 2 for state in optimizer.state.values())
    rank.assert_same_everywhere(model.parameters())


@on_ranks(2)
def test_sharded_gradients_that_wrapping_again_drops_are_named(rank):
    model = wrap(Stack(2).to(rank.device))
    optimizer = fused(model.parameters(), shard=True)
    loss_at(rank, 0)(model).backward()
    with pytest.warns(RuntimeWarning, match=r"layers\.0\.weight"):
        model = wrap(model.module)
    assert all(param.grad is None for param in model.parameters())
    train(rank, model, optimizer, [1])
    assert not optimizer.step_skipped


@on_ranks(2)
def test_a_failed_load_comes_first(rank):
    run = Lockstep(rank, Stack(3), fused, shard=True)
    run.step(loss_at(rank, 0))
    run.model = wrap(run.model.module, bucket_cap_mb=1)
    with pytest.raises(ValueError, match="saved parameter groups"):
        run.optimizer.load_state_dict({"state": {}, "param_groups": [{"params": [0]}]})
    run.step(loss_at(rank, 1))
    run.check()
