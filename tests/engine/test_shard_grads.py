"""shard_grads=True. The fuzzers draw it too, with graphs and loops that are not written here."""

import contextlib
import copy
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.nodes import BytesLeaving, placed
from support.oracle import (
    ONE_LAYER_MB,
    WIDTH,
    Stack,
    Twins,
    batch,
    in_backward,
    loss_of,
    owned,
    reduced,
    wrap,
)
from support.ranks import on_ranks
from support.stepping import BUILDERS, Lockstep, both_optimizers, fused, loss_at
from support.streams import (
    allocate_on_every_stream,
    give_hooks_streams,
    hold_up,
    new_streams,
    no_host_waits,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
STAGED = {"shard_grads": True}


def microbatches(rank, model, count, last_syncs=True, **options):
    for number in range(count):
        syncs = last_syncs and number == count - 1
        with contextlib.nullcontext() if syncs else model.no_sync():
            loss_of(model(batch(rank, number), **options)).backward()


@on_ranks(1, 3)
@both_optimizers
def test_training_follows_torch(rank, kind):
    module = Stack(dtype=BF16)
    module.layers[2].float()
    run = Lockstep(rank, module, BUILDERS[kind], wrapping=STAGED, shard=True, max_grad_norm=0.5)
    for step in range(3):
        for model in (run.model, run.plain):
            microbatches(rank, model, (step + rank.index) % 3 + 1, route=[step, 3, rank.index])
        run.finish_step()
    run.step(loss_at(rank, 3) if rank.index == 0 else lambda model: None)
    run.check()


@on_ranks(2, 3)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_16_bit_wire_loses_nothing_and_a_large_parameter_is_split(rank, dtype):
    """In 16 bits 2048 + 1 is 2048, and the sum of the largest fp16 numbers is infinite."""
    shapes = [(3, 1000), (0,), (5,), ()]
    params = nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes).to(rank.device)
    model = wrap(params, **STAGED)
    total = [torch.zeros(shape, dtype=torch.float64) for shape in shapes]
    for values in ([2048, 1, 1], [1, 1, 2**15], [2**15, 2**15, 0]):
        ramps = [torch.arange(p.numel()).view(p.shape) % 2 * 2.0 - 1 for p in params]
        with model.no_sync():
            grads = [(ramp * values[rank.index]).to(rank.device, dtype) for ramp in ramps]
            torch.autograd.backward(list(params), grads)
        total = [t + ramp * sum(values[: rank.world]) for t, ramp in zip(total, ramps, strict=True)]
    model.finish_grad_sync()
    for param, wanted in zip(params, total, strict=True):
        mean = owned(param, wanted / rank.world).float()
        torch.testing.assert_close(reduced(param).cpu(), mean, rtol=2**-22, atol=0)


@pytest.mark.cpu_only
@on_ranks(4)
@pytest.mark.parametrize(
    ("names", "dtype", "wire", "leaving"),
    [
        ("abcd", BF16, FP32, 1.5),
        ("abcd", FP32, BF16, 1.5),
        ("abab", BF16, FP32, 2),
        ("aabb", BF16, BF16, 1),
    ],
)
def test_a_microbatch_is_sent_once_and_summed_within_the_node_first(
    rank, names, dtype, wire, leaving
):
    """`leaving`: bytes that leave a node, for each element."""
    param = nn.Parameter(torch.zeros(2**14, dtype=dtype))
    ramp = torch.arange(2**14) % 16
    with placed(rank, names) as group:
        model = wrap(
            nn.ParameterList([param]),
            process_group=group,
            wire_dtype=wire,
            bucket_cap_mb=0.02,
            **STAGED,
        )
        with BytesLeaving(rank, names) as counter:
            with model.no_sync():
                param.backward((ramp * rank.index).to(dtype))
            model.finish_grad_sync()
        assert counter.of_this_node() / 2**14 == leaving
    assert torch.equal(reduced(param), owned(param, ramp * 1.5))


@on_ranks(2)
def test_a_rank_with_fewer_microbatches_has_the_whole_mean_when_its_backward_returns(rank):
    twins = Twins(rank, Stack(dtype=BF16), "staged")
    # The check begins with a collective of the user's.
    reports = twins.train(lambda model, step: microbatches(rank, model, 1 + 2 * rank.index), 2)
    assert [report.syncs for report in reports] == [3, 6]
    assert reports[1].buffer_bytes == sum(b.nbytes for b in reports[1].buckets) // 2


@on_ranks(2)
def test_a_layer_that_nested_backwards_reach_twice_is_late_only_once(rank):
    twins = Twins(rank, Stack(dtype=BF16), "staged", bucket_cap_mb=1)
    reports = twins.train(
        lambda model, _: microbatches(rank, model, 1, route=[0, 1, 0], reentrant=True), 3
    )
    assert [len(report.late) for report in reports] == [2, 0, 0]


@on_ranks(2)
@pytest.mark.parametrize(
    "first_step", ["ordinary", "reentrant with an unused head", "last layer first"]
)
def test_backward_pauses_for_a_slow_rank_and_does_not_pile_up_gradients(rank, first_step):
    """While rank 1 has not begun, rank 0 cannot get to the end of its backward."""
    module = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(12))).to(rank.device)
    model, store, x = (
        wrap(module, **STAGED),
        dist.distributed_c10d._get_default_store(),
        batch(rank),
    )
    key = f"at the end, {first_step}"
    if rank.index == 1:
        time.sleep(0.3)
        assert not store.check([key])
    x = in_backward(x, lambda: rank.index or store.set(key, ""))
    if first_step == "ordinary":
        loss_of(model(x)).backward()
    elif first_step == "last layer first":
        loss_of(module[:-1](module[-1](x))).backward()
    else:
        loss_of(torch.utils.checkpoint.checkpoint(module[:-1], x, use_reentrant=True)).backward()
    assert sum(bucket.left_early for bucket in model.report().buckets) >= 8
    dist.barrier()
    store.delete_key(key)


@pytest.mark.cpu_only
@on_ranks(2)
def test_a_pause_ends_if_the_other_rank_needs_this_one_to_go_on(rank):
    """Rank 0 has launched all buckets before the model's own collective, and rank 1 none."""
    twins = Twins(rank, Stack(12), "staged", process_group=dist.new_group())

    def program(model, step):
        x = batch(rank)
        if rank.index == 0:
            loss_of(model(in_backward(x, dist.barrier))).backward()
        else:
            loss_of(model(in_backward(model(x), dist.barrier), [])).backward()

    twins.train(program, 1)


@on_ranks(3)
@pytest.mark.parametrize("fails", ["in the first backward", "before any"])
def test_an_abort_in_one_microbatch_drops_them_all(rank, fails):
    twins = Twins(rank, Stack(dtype=BF16), "staged")
    model = twins.wrapped
    with pytest.warns(RuntimeWarning, match="rank 1 of the group aborted"):
        if rank.index == 1:
            if fails != "before any":
                with pytest.raises(ZeroDivisionError), model.no_sync():
                    loss_of(model(in_backward(batch(rank), lambda: 1 / 0))).backward()
            model.abort_step()
        else:
            microbatches(rank, model, 3 - rank.index, last_syncs=rank.index == 0)
            model.finish_grad_sync()
    assert model.step_aborted and all(param.grad is None for param in model.parameters())
    twins.train(lambda model, step: microbatches(rank, model, 2), 1)


EDITS = {
    "zeroes": lambda model, rank: rank.index or model.zero_grad(),
    "zeroes in place": lambda model, rank: rank.index or model.zero_grad(set_to_none=False),
    "zeroes its buffer": lambda model, rank: rank.index or model.zero_grad_buffer(),
    "scales by its own count": lambda model, rank: [
        p.grad.div_(2 + rank.index) for p in model.parameters()
    ],
}


@on_ranks(2)
@pytest.mark.parametrize("edit", EDITS)
def test_a_rank_that_alone_edits_its_sum_is_refused_on_all(rank, edit):
    twins = Twins(rank, Stack(2), "staged")
    if rank.index == 0 or edit.startswith("scales"):
        microbatches(rank, twins.wrapped, 1, last_syncs=False)
        EDITS[edit](twins.wrapped, rank)
    with pytest.raises(RuntimeError, match="have not zeroed or scaled their gradients alike"):
        twins.wrapped.finish_grad_sync()
    twins.train(lambda model, step: microbatches(rank, model, 2), 1)


@on_ranks(2)
@pytest.mark.parametrize("edited", ["sharded", "plain", "plain, in place"])
def test_so_is_one_beside_a_wrapper_without_shard_grads(rank, edited):
    params = [nn.Parameter(torch.zeros(512, device=rank.device)) for _ in range(2)]
    sharded, plain = (wrap(nn.ParameterList([p]), shard_grads=p is params[0]) for p in params)
    with pytest.raises(RuntimeError, match="have not zeroed or scaled their gradients alike"):
        if edited == "sharded":
            with sharded.no_sync():
                sum(params).sum().backward()
            params[0].grad.div_(1 + rank.index)
            sharded.finish_grad_sync()
        else:
            if rank.index == 1:
                with sharded.no_sync(), plain.no_sync():
                    sum(params).sum().backward()
                plain.zero_grad(set_to_none=edited == "plain")
            sum(params).sum().backward()
    plain.zero_grad()
    sum(params).sum().backward()
    assert all((reduced(param) == 1).all() for param in params)


@on_ranks(1)
def test_zeroing_in_place_comes_after_the_buckets_of_a_failed_backward(rank):
    twins = Twins(rank, Stack(), "staged")
    microbatches(rank, twins.wrapped, 1)
    with pytest.raises(ZeroDivisionError):
        loss_of(twins.wrapped(in_backward(batch(rank), lambda: 1 / 0))).backward()
    twins.wrapped.zero_grad(set_to_none=False)
    twins.train(lambda model, step: microbatches(rank, model, 2), 1)


@on_ranks(2)
def test_a_step_in_inference_mode_leaves_nothing_that_the_next_cannot_write(rank):
    run = Lockstep(rank, Stack(2, BF16), fused, wrapping=STAGED, shard=True)
    for step in range(3):
        run.model.release_grad_buffer()
        with torch.inference_mode(step == 1):
            run.model.restore_grad_buffer()
        for model in (run.model, run.plain):
            microbatches(rank, model, 1)
        with mock.patch.object(
            run.optimizer, "step", torch.inference_mode(step == 1)(run.optimizer.step)
        ):
            run.finish_step()
    run.check()


@on_ranks(2)
def test_grad_can_be_assigned_added_to_and_scaled(rank):
    params = nn.ParameterList([torch.zeros(20, 30).t(), torch.zeros(300, dtype=BF16)]).to(
        rank.device
    )
    model, own = wrap(params, **STAGED), 1.0 + 2 * rank.index
    ramps = [torch.arange(p.numel(), device=rank.device).view(p.shape) % 7.0 for p in params]
    with model.no_sync():
        params[0].backward(ramps[0] * own)
    params[1].grad = (ramps[1] * own).to(BF16)
    params[0].grad += ramps[0] * own
    torch._foreach_mul_([param.grad for param in params], 4)
    params[0].grad.data.sub_(ramps[0], alpha=3)
    model.finish_grad_sync()
    kept = params[0].grad
    params[1].grad.div_(torch.tensor([2.0], device=rank.device))
    for param, ramp, factor in zip(params, ramps, (13, 4), strict=True):
        assert torch.equal(reduced(param), owned(param, ramp * factor))
    model.zero_grad()
    params[0].backward(ramps[0])
    kept.zero_()
    assert torch.equal(reduced(params[0]), owned(params[0], ramps[0]))


@on_ranks(2)
def test_what_needs_whole_gradients_names_the_remedy(rank):
    module = Stack(2).to(rank.device)
    with pytest.raises(ValueError, match=r"layers.0.weight' adds into main_grad.*leave out"):
        wrap(module, direct_grad_params=["layers.0.weight"], **STAGED)
    with pytest.raises(
        RuntimeError,
        match=r"shard_grads=True.*shard_grads=False|shard_grads=False.*shard_grads=True",
    ):
        wrap(module, shard_grads=rank.index == 0)
    model, weight = wrap(module, **STAGED), module.layers[0].weight
    microbatches(rank, model, 1)
    before = copy.deepcopy(module.state_dict())
    for action, message in [
        (weight.main_grad.norm, r"no rank has the whole main_grad.*grad_norms\(\)"),
        (lambda: weight.main_grad.add_(1), "without shard_grads"),
        (weight.grad.norm, "give the optimizer max_grad_norm"),
        (torch.optim.AdamW(model.parameters()).step, r"AdamW needs whole.*shard=True"),
        (lambda: fused(model.parameters()), "Give the optimizer shard=True"),
        (lambda: model.register_comm_hook(None, default_hooks.allreduce_hook), "pass wire_dtype"),
        (model.join, r"call optimizer.step\(\) with no backward"),
        (model.release_grad_buffer, "would lose the gradient"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            action()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.accelerator
@on_ranks(2)
def test_hooks_on_several_streams_and_no_host_wait_within_the_pool(rank):
    module = Stack(dtype=BF16).to(rank.device)
    keep = give_hooks_streams(module, new_streams(rank, 2))
    twins = Twins(rank, module, "staged", bucket_cap_mb=4 * ONE_LAYER_MB)
    del keep
    x, routes = batch(rank), [None, [5, *range(6)], [5, 0, 5], None]
    for model in (twins.wrapped, twins.plain):
        torch.accelerator.synchronize()
        with no_host_waits(rank) if model is twins.wrapped else contextlib.nullcontext():
            for route in routes:
                hold_up(rank)
                with model.no_sync():
                    loss_of(model(x.detach().requires_grad_(), route, route is not None)).backward()
                allocate_on_every_stream(rank)
            model.finish_grad_sync()
            for param in twins.wrapped.parameters():
                reduced(param).clone()
    torch.accelerator.synchronize()
    twins.check()
