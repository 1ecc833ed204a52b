"""torch's communication hooks, against torch's DistributedDataParallel under the same hook."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from support.oracle import Stack, Twins, after_opening_message, batch, in_backward, loss_of, wrap
from support.ranks import on_ranks
from support.streams import with_power_sgd
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook


def power_sgd_state():
    return powerSGD_hook.PowerSGDState(
        None, matrix_approximation_rank=1, start_powerSGD_iter=2, min_compression_rate=1
    )


def bf16_hook(group, bucket):
    # torch's wrapper refuses the stock one by its name on a machine without NCCL.
    return default_hooks.bf16_compress_hook(group, bucket)


HOOKS = {
    "allreduce": default_hooks.allreduce_hook,
    "fp16": default_hooks.fp16_compress_hook,
    "bf16": default_hooks.bf16_compress_hook,
    "fp16 wrapper": default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook),
}


@on_ranks(2)
@pytest.mark.parametrize("hook", HOOKS)
def test_stock_hooks_match_torch_ddp(rank, hook):
    module = Stack().to(rank.device)
    theirs = nn.parallel.DistributedDataParallel(copy.deepcopy(module), find_unused_parameters=True)
    ours = wrap(module)
    theirs.register_comm_hook(None, bf16_hook if hook == "bf16" else HOOKS[hook])
    ours.register_comm_hook(None, HOOKS[hook])
    for step in range(3):
        for model in (theirs, ours):
            model.zero_grad()
            with model.no_sync():
                loss_of(model(batch(rank, 9), [0, 4])).backward()
            loss_of(model(batch(rank, step), [0, 1 + rank.index, 4])).backward()
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert mine.grad is other.grad is None or torch.equal(mine.grad, other.grad)


@on_ranks(2)
def test_a_hook_that_is_registered_inside_backward_serves_from_the_next(rank):
    twins = Twins(rank, Stack())
    calls = []

    def counting_hook(group, bucket):
        calls.append(bucket.index())
        return default_hooks.allreduce_hook(group, bucket)

    weight = twins.wrapped.module.layers[3].weight
    with weight.register_hook(lambda _: twins.wrapped.register_comm_hook(None, counting_hook)):
        twins.train(lambda model, step: loss_of(model(batch(rank, step))).backward(), steps=1)
    assert calls == []
    twins.train(lambda model, step: loss_of(model(batch(rank, step))).backward(), steps=1)
    assert calls != []


@on_ranks(2)
@with_power_sgd
def test_power_sgd_matches_torch_ddp(rank):
    # One matrix, since the hook draws its random vectors in the order of a bucket's tensors.
    module = nn.Linear(24, 16).to(rank.device)
    theirs, ours = (
        nn.parallel.DistributedDataParallel(copy.deepcopy(module)),
        wrap(module, bucket_cap_mb=1),
    )
    states = [power_sgd_state(), power_sgd_state()]
    for model, state in zip((theirs, ours), states, strict=True):
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for step in range(6):
        for model in (theirs, ours):
            model.zero_grad()
            loss_of(model(rank.randn(8, 24, seed=step))).backward()
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, other.grad)
    assert torch.linalg.matrix_rank(module.weight.grad) == 1
    assert states[1].iter == 6 and states[1].process_group is None


@on_ranks(2, 3)
@with_power_sgd
def test_power_sgd_over_many_buckets_and_uneven_routes(rank):
    model = wrap(Stack().to(rank.device))
    state = power_sgd_state()
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for step in range(5):
        model.zero_grad()
        if (step, rank.index) != (3, 1):
            loss_of(model(batch(rank, step), [5, rank.index, 4])).backward()
        model.finish_grad_sync()
        rank.assert_same_everywhere(param.main_grad for param in model.parameters())
    assert state.iter == 5
    assert model.layers[3].weight.grad is None and not model.layers[3].weight.main_grad.any()


@on_ranks(2, 3)
@pytest.mark.not_sim
def test_a_hook_with_late_gradients_and_a_collective_in_backward(rank):
    def all_reduce():
        ones = torch.ones(128 * rank.world, device=rank.device)
        dist.all_reduce(ones)
        assert (ones == rank.world).all()

    def program(model, step):
        x = in_backward(model(batch(rank, step), [5] * step, reentrant=True), all_reduce)
        loss_of(model(x, range(1 + 2 * rank.index, 6))).backward()

    twins = Twins(rank, Stack())
    twins.wrapped.register_comm_hook(None, default_hooks.allreduce_hook)
    assert twins.train(program)[-1].late


@on_ranks(2)
def test_a_hook_sees_real_buckets_of_undivided_gradients(rank):
    seen = []

    def keep_local(state, bucket):
        assert isinstance(bucket, dist.GradBucket)
        assert [g.shape for g in bucket.gradients()] == [p.shape for p in bucket.parameters()]
        seen.append((bucket.index(), bucket.is_last()))
        future = torch.futures.Future()
        future.set_result(bucket.buffer() * state)
        return future

    twins = Twins(rank, Stack(depth=3))
    twins.wrapped.register_comm_hook(2, keep_local)
    for _ in range(2):
        twins.zero()
        twins.run(lambda model: loss_of(model(batch(rank), [2, 1, 0])).backward())
    assert seen == [(0, False), (1, False), (2, True)] * 2
    for param, twin in zip(twins.wrapped.parameters(), twins.plain.parameters(), strict=True):
        assert torch.equal(param.grad.double(), 2 * twins.plain.totals[twin][0])


@on_ranks(2)
@with_power_sgd
def test_power_sgd_beside_late_gradients_and_a_second_wrapper(rank):
    models = [wrap(Stack().to(rank.device)) for _ in range(3)]
    for model in models[:2]:
        model.register_comm_hook(power_sgd_state(), powerSGD_hook.powerSGD_hook)
    for step in range(6):
        x = batch(rank, step)
        for model in models:
            model.zero_grad()
            x = model(x, [0, 1, 2, 3, 4] + [5] * (step + rank.index), reentrant=True)
        loss_of(after_opening_message(models[2], x)).backward()
        rank.assert_same_everywhere(p.main_grad for model in models for p in model.parameters())
    assert models[2].report().late


@pytest.mark.cpu_only
@on_ranks(1)
def test_a_wrapper_is_collected_on_the_thread_that_completes_a_hook(rank):
    spare, model = [wrap(Stack())], wrap(Stack(depth=1))

    def on_another_thread(state, bucket):
        future = torch.futures.Future()
        threading.Timer(0.2, lambda: (spare.clear(), future.set_result(bucket.buffer()))).start()
        return future

    model.register_comm_hook(None, on_another_thread)
    loss_of(model(batch(rank))).backward()
    assert not spare and model.report().syncs == 1


@on_ranks(2)
def test_bad_hooks(rank):
    model = wrap(Stack().to(rank.device), process_group=dist.new_group())
    with pytest.raises(TypeError, match="must be callable"):
        model.register_comm_hook(None, 3)
    with pytest.raises(RuntimeError, match="rank 1 has fp16_compress_hook"):
        model.register_comm_hook(None, HOOKS["fp16" if rank.index else "allreduce"])
    model.register_comm_hook(None, lambda state, bucket: bucket.buffer())
    with pytest.raises(RuntimeError, match="only once"):
        model.register_comm_hook(None, HOOKS["fp16"])
    with pytest.raises(TypeError, match="returned Tensor"):
        loss_of(model(batch(rank))).backward()
