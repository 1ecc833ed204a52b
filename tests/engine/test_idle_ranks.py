"""A backward may wait for a bucket that has left, so no rank may put off its part of one."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from support.oracle import Stack, Twins, assert_no_gradients, batch, loss_of, wrap
from support.ranks import on_ranks
from support.stepping import fused
from support.streams import with_power_sgd
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import gradbuf


def blocking_mean(group, bucket):
    dist.all_reduce(bucket.buffer().div_(dist.get_world_size(group)), group=group)
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def waits_for_the_device(x):
    """By then every bucket of the later layers has left."""
    x.register_hook(lambda grad: torch.accelerator.synchronize())
    return x


@on_ranks(2, 3)
@pytest.mark.parametrize("wrappers", [1, 2])
def test_a_blocking_hook_while_a_rank_has_no_backward(rank, wrappers):
    *_idle, twins = (Twins(rank, Stack()) for _ in range(wrappers))
    twins.wrapped.register_comm_hook(None, blocking_mean)

    def program(model, step):
        if rank.index != step:
            loss_of(model(batch(rank, step))).backward()
        model.finish_grad_sync()

    twins.train(program)


@on_ranks(2)
@with_power_sgd
def test_power_sgd_under_join_matches_torch_ddp(rank):
    module, weights = nn.Linear(24, 16, bias=False).to(rank.device), []
    for wrapper in (nn.parallel.DistributedDataParallel, gradbuf.DistributedDataParallel):
        model = wrapper(copy.deepcopy(module))
        state = powerSGD_hook.PowerSGDState(None, 1, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with model.join():
            for step in range(3 + 3 * rank.index):
                optimizer.zero_grad()
                loss_of(model(rank.randn(8, 24, seed=step))).backward()
                optimizer.step()
        assert state.iter == 6
        weights.append(model.module.weight)
    torch.testing.assert_close(*weights)


@pytest.mark.accelerator
@on_ranks(2)
@pytest.mark.parametrize("idle", ["finishes", "has synced once", "joins", "steps"])
@pytest.mark.parametrize("wire", [torch.float32, torch.bfloat16])
def test_a_device_wide_wait_in_backward(rank, idle, wire):
    model = wrap(nn.Linear(1, 1, bias=False).to(rank.device), wire_dtype=wire)
    optimizer = fused(model.parameters())

    def backward():
        x = waits_for_the_device(torch.ones(1, device=rank.device).requires_grad_() * 1)
        model(x).backward()

    if idle == "has synced once":
        backward()
    with model.join() if idle == "joins" else contextlib.nullcontext():
        if rank.index == 0:
            backward()
        if idle != "joins":
            optimizer.step() if idle == "steps" else model.finish_grad_sync()
        if rank.index == 0:
            assert model.weight.main_grad.item() == (1.5 if idle == "has synced once" else 0.5)


@pytest.mark.accelerator
@on_ranks(2)
def test_an_optimizer_over_two_groups_serves_both(rank):
    models = [wrap(Stack().to(rank.device), process_group=dist.new_group()) for _ in range(2)]
    optimizer = fused([param for model in models for param in model.parameters()])
    if rank.index == 0:
        x = waits_for_the_device(batch(rank) * 1)
        loss_of(models[1](models[0](x))).backward()
    optimizer.step()
    assert not optimizer.step_skipped and optimizer.grad_norm > 0
    rank.assert_same_everywhere(param for model in models for param in model.parameters())


@pytest.mark.accelerator
@on_ranks(4)
@pytest.mark.parametrize("aborts", [False, True])
def test_the_experts_of_a_rank_without_a_backward_are_sent_at_once(rank, aborts):
    module = Stack(depth=2).to(rank.device)
    groups = gradbuf.parallel_groups(expert=2)
    model = wrap(module, parallel_groups=groups, expert_params=list(module.layers[1].parameters()))

    def step():
        if rank.index != 0:
            loss_of(model(waits_for_the_device(batch(rank) * 1))).backward()
        model.abort_step() if aborts and rank.index == 0 else model.finish_grad_sync()

    if aborts:
        with pytest.warns(RuntimeWarning, match="aborted this step"):
            step()
        return assert_no_gradients(model)
    step()
    rank.assert_same_everywhere([module.layers[0].weight.grad])
    experts = rank.gather(module.layers[1].weight.grad)
    assert torch.equal(experts[0], experts[2]) and experts[0].any()


@pytest.mark.accelerator
@on_ranks(2)
@pytest.mark.parametrize("shard", [False, True])
def test_nothing_connects_inside_backward(rank, shard):
    """Rank 1 sends its first bucket only after a collective that rank 0 reaches after its own."""
    twins = Twins(rank, Stack(), "sharded" if shard else "plain", process_group=dist.new_group())
    ones = torch.ones(1, device=rank.device)
    dist.all_reduce(ones)

    def program(model, step):
        x = model(batch(rank), [5] if rank.index else [0])
        x.register_hook(lambda grad: dist.all_reduce(ones))
        loss_of(model(x, [] if rank.index else [5])).backward()

    twins.train(program, steps=1)
