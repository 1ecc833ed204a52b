"""Megatron's contract: no `.grad`, no_sync() read in backward, and sums as well as means."""

import pytest
import torch
from support.fused import FusedStack
from support.main_grad_only import MainGradTwins, Overlapped
from support.oracle import ALL_SETUPS, Stack, batch, in_backward, loss_of, normal_step, owned
from support.ranks import on_ranks

import gradbuf


def fused():
    module = FusedStack()
    module.gradient_accumulation_fusion = True
    return module


@on_ranks(2, 3)
@pytest.mark.parametrize("setup", ALL_SETUPS)
@pytest.mark.parametrize("divisor", [None, 1, 4])
def test_syncs_and_local_passes_add_up_whatever_the_divisor(rank, setup, divisor):
    def program(model, step):
        for index in range(3):
            loss = loss_of(model(batch(rank, 3 * step + index), [0, 1 + (index + rank.index) % 4]))
            if index == step:
                with model.no_sync():
                    loss.backward()
            else:
                loss.backward()

    module = fused() if divisor == 1 else Stack(dtype=torch.bfloat16)
    MainGradTwins(rank, module, setup, divisor=divisor).train(
        program, steps=3 - (setup == "triton")
    )


@on_ranks(2)
def test_no_sync_is_read_in_backward(rank):
    model = Overlapped(Stack().to(rank.device), "plain", 2)
    outside = loss_of(model(batch(rank)))
    with model.no_sync():
        inside = loss_of(model(batch(rank)))
        outside.backward()
    assert model.report().syncs == 0
    inside.backward()
    model.finish_grad_sync()
    report = model.report()
    assert report.syncs == 1 and all(bucket.left_early for bucket in report.buckets)


@on_ranks(2)
@pytest.mark.parametrize("setup", ALL_SETUPS)
def test_writes_that_leave_no_trace_are_reduced(rank, setup):
    model = Overlapped(Stack().to(rank.device), setup, 2)
    bias, weight = model.module.layers[5].bias, model.module.layers[4].weight
    for backward in (False, True):
        model.zero_grad_buffer()
        bias.main_grad.data.fill_(rank.index)
        weight.grad = torch.full_like(weight, 3 * rank.index)
        if backward:
            loss_of(model(batch(rank), [0])).backward()
        model.finish_grad_sync()
        assert (owned(bias, bias.main_grad) == 0.5).all()
        assert (owned(weight, weight.main_grad) == 1.5).all() and weight.grad is None


@on_ranks(2)
def test_the_alias_that_an_optimizer_leaves_in_grad_is_not_added(rank):
    def program(model, step):
        for _ in range(2):
            normal_step(rank)(model, step)
            for param in filter(lambda p: hasattr(p, "main_grad"), model.parameters()):
                param.grad = param.main_grad
        normal_step(rank)(model, step)

    MainGradTwins(rank, Stack()).train(program)


@on_ranks(2)
@pytest.mark.parametrize("setup", ["plain", "sharded"])
def test_an_undeclared_writer_that_precedes_its_bucket_is_right(rank, setup):
    MainGradTwins(rank, FusedStack(), setup).train(normal_step(rank))


@on_ranks(1)
def test_an_undeclared_placeholder_is_refused(rank):
    model = Overlapped(FusedStack().to(rank.device), "plain", 1)
    model.module.layers[2].weight.grad_added_to_main_grad = False
    normal_step(rank)(model, 0)
    with pytest.raises(RuntimeError, match=r"'layers\.2\.weight', and its placeholder"):
        model.finish_grad_sync()


@on_ranks(2)
def test_a_rank_that_zeroes_without_a_sync_is_found_out(rank):
    model = Overlapped(Stack().to(rank.device), "plain", 2)
    if rank.index == 0:
        with model.no_sync():
            normal_step(rank)(model, 0)
        model.zero_grad_buffer()
    with pytest.raises(RuntimeError, match="in different steps"):
        normal_step(rank)(model, 0)


@on_ranks(2)
def test_an_abort_drops_the_step_everywhere(rank):
    twins = MainGradTwins(rank, Stack())
    model = twins.wrapped
    with pytest.warns(RuntimeWarning, match="rank 1 of the group aborted"):
        try:
            x = in_backward(batch(rank), lambda: 1 / (1 - rank.index))
            loss_of(model(x)).backward()
        except ZeroDivisionError:
            model.abort_step()
    model.finish_grad_sync()
    assert model.step_aborted and not any(p.main_grad.any() for p in model.parameters())
    model.zero_grad_buffer()
    twins.train(normal_step(rank))


@on_ranks(1)
def test_gradbufs_optimizers_are_refused(rank):
    model = Overlapped(Stack().to(rank.device), "plain", 1)
    with pytest.raises(ValueError, match="takes Megatron's optimizers"):
        gradbuf.optim.AdamW(model.parameters())
