"""What a step asks of the device and of the other ranks, and that nothing it keeps goes stale."""

import warnings
import weakref

import pytest
import simulator
import torch
from support.oracle import Stack, wrap
from support.ranks import on_ranks
from support.stepping import (
    BUILDERS,
    Lockstep,
    both_optimizers,
    fused,
    loss_at,
    mixed,
    sharded_or_not,
)

from gradbuf.optim._interface import gradients_of


def two_dtypes():
    module = Stack(4, torch.bfloat16)
    module.layers[1].float()
    return module


def counts_of_steps(rank, build, **options):
    # A second dtype in a sharded bucket takes a second gather.
    module = Stack(4, torch.bfloat16) if options.get("shard") else two_dtypes()
    model = wrap(module.to(rank.device))
    optimizer = build(model.parameters(), max_grad_norm=1, loss_scale="dynamic", **options)
    tokens, counts = torch.ones((), device=rank.device), []
    for step in range(4):
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.scale_loss(loss_at(rank, step)(model)).backward()
        counts.append(simulator.count(lambda: optimizer.step(tokens=tokens)))
        optimizer.zero_grad()
    return counts[1:], len(model.report().buckets)


@pytest.mark.sim
@on_ranks(2)
@sharded_or_not
def test_adamw_is_eight_operations_and_no_wait(rank, shard):
    counts, buckets = counts_of_steps(rank, fused, shard=shard)
    # The upload, the copy of `tokens`, norm, total, all-reduce, decision, update and download.
    # Of tensors this small, rank 1 owns nothing. It leaves out the norm and the update.
    idle = shard and rank.index == 1
    assert counts == [(8 - 2 * idle + shard * buckets, 0)] * 3, counts


@pytest.mark.sim
@on_ranks(2)
def test_masters_around_another_optimizer_wait_once(rank):
    counts, _ = counts_of_steps(rank, mixed)
    assert [count.host_waits for count in counts] == [1] * 3


@on_ranks(2)
def test_a_step_follows_state_and_groups_that_were_changed_since_the_last(rank):
    pair = Lockstep(rank, two_dtypes(), fused)
    optimizers = pair.optimizer, pair.reference

    def replace_moments(optimizer):
        for state in optimizer.state.values():
            state["exp_avg"] = state["exp_avg"] * 2

    def repoint_moments(optimizer):
        for state in optimizer.state.values():
            state["exp_avg_sq"].data = state["exp_avg_sq"] * 2

    def recount(optimizer):
        next(iter(optimizer.state.values()))["step"] = torch.tensor(50.0)

    def regroup(optimizer):
        group = optimizer.param_groups[0]
        group["params"], moved = group["params"][:3], group["params"][3:]
        optimizer.add_param_group({"params": moved, "lr": 0.001})

    def move_to_the_next_group(optimizer):
        first, second = (group["params"] for group in optimizer.param_groups)
        second.insert(0, first.pop())

    changes = [replace_moments, repoint_moments, recount, regroup, move_to_the_next_group]
    for step, change in enumerate([*changes, id]):
        pair.step(loss_at(rank, step))
        pair.step(loss_at(rank, step, [step % 4]))
        pair.check()
        for optimizer in optimizers:
            change(optimizer)


@on_ranks(1)
def test_a_step_keeps_no_state_alive(rank):
    pair = Lockstep(rank, two_dtypes(), fused)
    pair.step(loss_at(rank, 0))
    states = pair.optimizer.state.values()
    moments = [weakref.ref(state.pop("exp_avg").untyped_storage()) for state in states]
    assert moments and not any(moment() is not None for moment in moments)


def barriers_of(model):
    return model._engine_group.dense.reducer.barriers


def clip_as_a_trainer(optimizer, step_follows=True):
    with gradients_of(optimizer).undisturbed(until_step=step_follows):
        optimizer.scaler.unscale_(optimizer)
        gradients_of(optimizer).clip(1e6)


@on_ranks(2, 3)
@both_optimizers
@sharded_or_not
def test_the_hosts_meet_once_for_unscaling_clipping_and_stepping(rank, kind, shard):
    pair = Lockstep(rank, Stack(3), BUILDERS[kind], loss_scale=4, shard=shard)
    for step in range(4):
        before, idle = barriers_of(pair.model), (step, rank.index) == (2, 1)
        # One rank alone may have a callback before the step.
        follows = (step, rank.index) != (3, 0)
        for model in () if idle else (pair.model, pair.plain):
            pair.optimizer.scale_loss(loss_at(rank, step)(model)).backward()
        clip_as_a_trainer(pair.optimizer, follows)
        pair.finish_step()
        assert barriers_of(pair.model) - before == (2 if follows else 3)
    pair.check()


@on_ranks(2)
def test_a_step_that_is_left_out_after_clipping_binds_no_rank(rank):
    pair = Lockstep(rank, Stack(3), fused, loss_scale=4)
    for step in range(2):
        pair.optimizer.scale_loss(loss_at(rank, step)(pair.model)).backward()
        clip_as_a_trainer(pair.optimizer)
        pair.optimizer.zero_grad()
        pair.step(loss_at(rank, step) if rank.index == step else lambda model: None)
    pair.check()


@on_ranks(2)
@pytest.mark.parametrize("step_follows", [False, True])
def test_ranks_may_run_a_backward_after_clipping(rank, step_follows):
    pair = Lockstep(rank, Stack(3), fused)
    for step in range(2):
        for model in (pair.model, pair.plain):
            loss_at(rank, step)(model).backward()
        clip_as_a_trainer(pair.optimizer, step_follows)
        runs_one = step_follows or rank.index == step
        pair.step(loss_at(rank, step + 5) if runs_one else lambda model: None)
    pair.check()


@on_ranks(2)
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("event", ["abort", "assign", "another wrapper"])
def test_one_rank_may_act_alone_after_unscaling(rank, event, clips):
    model, other = (wrap(Stack(3).to(rank.device)) for _ in range(2))
    optimizer = fused(model.parameters(), loss_scale=4)
    param = model.module.layers[0].weight
    warnings.filterwarnings("ignore", ".*aborted this step")
    for step in range(2):
        optimizer.scale_loss(loss_at(rank, step)(model)).backward()
        optimizer.scaler.unscale_(optimizer)
        if rank.index == step and event == "abort":
            model.abort_step()
        elif rank.index == step and event == "assign":
            param.grad = param.grad.clone()
        elif rank.index == step:
            loss_at(rank, step)(other).backward()
        if clips:
            clip_as_a_trainer(optimizer, step_follows=False)
        optimizer.step()
        assert optimizer.step_skipped == (event == "abort")
        optimizer.zero_grad()
    rank.assert_same_everywhere(model.parameters())


@on_ranks(2)
@both_optimizers
@sharded_or_not
@pytest.mark.parametrize("after_clipping", [False, True])
def test_no_rank_steps_if_one_has_changed_a_setting(rank, kind, shard, after_clipping):
    model = wrap(Stack(3).to(rank.device))
    optimizer = BUILDERS[kind](model.parameters(), loss_scale=4, shard=shard)
    group, before = optimizer.param_groups[0], [p.detach().clone() for p in model.parameters()]
    optimizer.scale_loss(loss_at(rank, 0)(model)).backward()
    calls = [
        lambda: group.update(lr=group["lr"] * (1 + rank.index)),
        lambda: clip_as_a_trainer(optimizer),
    ]
    for call in calls[::-1] if after_clipping else calls:
        call()
    with pytest.raises(RuntimeError, match=r"would step differently|no rank has made"):
        optimizer.step()
        assert optimizer.step_skipped
        gradients_of(optimizer).skips.report()
    assert all(map(torch.equal, model.parameters(), before))

    group["lr"] = 0.01
    for step in range(2):
        optimizer.zero_grad()
        optimizer.scale_loss(loss_at(rank, step)(model)).backward()
        optimizer.step()
        assert not optimizer.step_skipped
    rank.assert_same_everywhere(model.parameters())


@pytest.mark.cpu_only
@on_ranks(2)
def test_a_backward_on_one_rank_that_breaks_the_seal_raises_on_all(rank):
    model = wrap(Stack(3), process_group=torch.distributed.new_group())
    optimizer = fused(model.parameters())
    before = [param.detach().clone() for param in model.parameters()]
    loss_at(rank, 0)(model).backward()
    clip_as_a_trainer(optimizer)
    with pytest.raises(RuntimeError, match="while others went on to optimizer"):
        optimizer.step() if rank.index else loss_at(rank, 1)(model).backward()
    assert all(map(torch.equal, model.parameters(), before))


@on_ranks(1)
def test_a_step_count_that_was_offloaded_goes_on_counting(rank):
    model = wrap(Stack(1).to(rank.device))
    optimizer = fused(model.parameters())
    for step in range(3):
        loss_at(rank, step)(model).backward()
        optimizer.step()
        for state in optimizer.state.values():
            state["step"].data = state["step"].data.clone()
    assert [state["step"].item() for state in optimizer.state.values()] == [3, 3]


@pytest.mark.sim
@on_ranks(1)
def test_a_step_on_a_side_stream_leaves_no_hazard(rank):
    model = wrap(Stack(3).to(rank.device))
    optimizer = fused(model.parameters())
    main, side = torch.accelerator.current_stream(), torch.Stream(rank.device)
    for stream in (main, main, side):
        torch.accelerator.synchronize()
        loss_at(rank, 0)(model).backward()
        stream.wait_stream(main)
        with stream:
            optimizer.step()
        reusing = [torch.ones(11, dtype=torch.float64, device=rank.device) for _ in range(50)]
        assert optimizer.grad_norm > 0 and reusing
    simulator.assert_no_hazard()
