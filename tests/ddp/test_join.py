"""Ranks whose data ends at different steps."""

import pytest
import torch
import torch.distributed as dist
from support.oracle import WIDTH, Stack, Twins, batch, loss_of, wrap
from support.ranks import on_ranks
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

import gradbuf


def counter(rank):
    """A model whose gradient is its input."""
    module = nn.Linear(1, 1, bias=False).to(rank.device)
    nn.init.zeros_(module.weight)
    return module


def feed(model, value):
    model(torch.full((1,), float(value), device=model.device)).backward()


@on_ranks(2, 3)
@pytest.mark.parametrize("context", ["join", "Join", "one Join for all epochs"])
@pytest.mark.parametrize("setup", ["plain", "late"])
def test_three_and_five_batches(rank, context, setup):
    module = nn.Sequential(Stack(), nn.BatchNorm1d(WIDTH)).to(rank.device)
    model = wrap(module, setup)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    reused = Join([model]) if context.startswith("one") else None
    for epoch in range(2):
        with reused or (model.join() if context == "join" else Join([model])):
            for step in range(5 if rank.index == epoch else 3):
                optimizer.zero_grad()
                with model.no_sync():
                    model(batch(rank, step + 9)).sin().sum().backward()
                model(batch(rank, step)).sin().sum().backward()
                optimizer.step()
        rank.assert_same_everywhere([*model.parameters(), *model.buffers()])
        assert module[1].num_batches_tracked == 10 * (epoch + 1)
    optimizer.zero_grad()
    model(batch(rank)).sin().sum().backward()
    rank.assert_same_everywhere(param.grad for param in model.parameters())


@on_ranks(2)
@pytest.mark.parametrize("divide_by_world", [True, False])
@pytest.mark.parametrize("zeroing", ["none", "data", "never"])
def test_a_joined_rank_contributes_zeros(rank, divide_by_world, zeroing):
    model = wrap(counter(rank))
    means = [6, 2, 2] if divide_by_world else [6, 4, 4]
    with model.join(divide_by_initial_world_size=divide_by_world):
        for step in range(1 if rank.index == 0 else 3):
            feed(model, 4 if rank.index else 8)
            expected = sum(means[: step + 1]) if zeroing == "never" else means[step]
            assert model.weight.grad.item() == expected
            if zeroing == "none":
                model.zero_grad()
            elif zeroing == "data":
                model.weight.grad.data.zero_()
    assert rank.index == 1 or model.weight.grad is None


@on_ranks(2)
def test_unsynced_leftovers_of_a_joined_rank_do_not_count(rank):
    model = wrap(counter(rank))
    with model.join():
        for step in range(1 + rank.index):
            model.zero_grad()
            feed(model, 2)
            assert model.weight.grad.item() == (1 if step else 2)
            # As a critic is used in a generator's step.
            with model.no_sync():
                feed(model, 100)


@on_ranks(2)
def test_a_wrapper_that_is_left_out_of_the_join_raises(rank):
    listed, left_out = wrap(counter(rank)), wrap(counter(rank))
    with pytest.raises(RuntimeError, match="not in its Join"), listed.join():
        for _ in range(1 + rank.index):
            feed(left_out, 1)


@on_ranks(2)
def test_two_wrappers_in_one_join(rank):
    first, second = wrap(counter(rank)), wrap(counter(rank))
    with Join([first, second]):
        for step in range(1 + 2 * rank.index):
            for model in (first, second):
                model.zero_grad()
                feed(model, 4)
                assert model.weight.grad.item() == (2 if step else 4)


@on_ranks(2)
def test_with_zero_redundancy_optimizer(rank):
    model = wrap(nn.Linear(1, 1).to(rank.device))
    start = [param.item() for param in model.parameters()]
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1)
    with Join([model, optimizer]):
        for _ in range(1 + 2 * rank.index):
            optimizer.zero_grad()
            feed(model, 1)
            optimizer.step()
    assert [param.item() for param in model.parameters()] == pytest.approx([x - 2 for x in start])


@on_ranks(2)
def test_throw_on_early_termination(rank):
    twins = Twins(rank, Stack())
    model = twins.wrapped
    steps = 0
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        model.join(throw_on_early_termination=True),
    ):
        for _ in range(2 + rank.index):
            loss_of(model(batch(rank))).backward()
            steps += 1
    assert steps == 2
    dist.barrier()
    twins.zero()
    twins.train(lambda model, step: loss_of(model(batch(rank, step))).backward())


@on_ranks(2)
@pytest.mark.parametrize("aborter", [0, 1])
def test_an_abort_in_the_last_step_ends_with_the_join(rank, aborter):
    model = wrap(Stack().to(rank.device))
    optimizer = gradbuf.optim.AdamW(model.parameters())
    with pytest.warns(RuntimeWarning, match="aborted this step"), model.join():
        if rank.index == aborter:
            model.abort_step()
            optimizer.step()
            optimizer.zero_grad()
    assert not model.step_aborted
    if rank.index == aborter:
        loss_of(model(batch(rank))).backward()
    optimizer.step()
    assert not optimizer.step_skipped
    rank.assert_same_everywhere(model.parameters())


def step(rank, model, optimizer):
    loss_of(model(batch(rank))).backward()
    optimizer.step()
    model.zero_grad()


@on_ranks(2)
@pytest.mark.parametrize("on_device", [False, True])
def test_a_learning_rate_that_is_a_tensor_stays_where_it_is(rank, on_device):
    model = wrap(Stack(1).to(rank.device))
    rate = torch.tensor(0.01).to(rank.device if on_device else "cpu")
    optimizer = gradbuf.optim.AdamW(model.parameters(), lr=rate)
    with model.join():
        for _ in range(1 + rank.index):
            step(rank, model, optimizer)
    step(rank, model, optimizer)
    assert optimizer.param_groups[0]["lr"].device == rate.device


@on_ranks(2)
def test_a_group_that_is_added_after_a_rank_has_joined(rank):
    model = wrap(Stack(2).to(rank.device))
    optimizer = gradbuf.optim.AdamW(model.layers[0].parameters())
    with pytest.raises(RuntimeError, match="Add groups before join"), model.join():
        if rank.index == 1:
            optimizer.add_param_group({"params": model.layers[1].parameters()})
            step(rank, model, optimizer)
