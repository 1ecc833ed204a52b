"""Ranks that skip a backward, raise in one, or fall out of step."""

import contextlib
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.oracle import (
    SETUPS,
    WIDTH,
    ZEROING_STYLES,
    Stack,
    Twins,
    assert_no_gradients,
    batch,
    collectives_of,
    in_backward,
    loss_of,
    normal_step,
    wrap,
)
from support.ranks import on_ranks
from torch import nn


def fail():
    raise MemoryError("out of memory")


def failing_loss(rank, model, reentrant=False):
    """Its backward raises after the last three layers."""
    x = in_backward(model(batch(rank), [0, 1, 2], reentrant), fail)
    return loss_of(model(x, [3, 4, 5], reentrant))


def aborted():
    return pytest.warns(RuntimeWarning, match="aborted this step")


@on_ranks(2, 3)
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("zeroing", ZEROING_STYLES)
def test_a_rank_runs_no_backward(rank, setup, zeroing):
    def program(model, step):
        if step % 2 or rank.index != step // 2:
            for microbatch in range(1 + step // 2):
                loss_of(model(batch(rank, step + microbatch))).backward()
        model.finish_grad_sync()

    Twins(rank, Stack(), setup).train(program, zeroing=zeroing)


@on_ranks(1, 2, 3)
def test_finish_reduces_what_no_sync_left_and_only_once(rank):
    def program(model, step):
        with model.no_sync():
            for microbatch in range((rank.index + step) % 3):
                loss_of(model(batch(rank, microbatch), [microbatch, 5])).backward()
        model.finish_grad_sync()
        model.finish_grad_sync()

    reports = Twins(rank, Stack(dtype=torch.bfloat16)).train(program, steps=3)
    assert reports[-1].syncs == (2 if rank.world == 1 else 3)


@on_ranks(2)
@pytest.mark.parametrize("zeroing", ZEROING_STYLES)
def test_no_rank_runs_a_backward(rank, zeroing):
    def program(model, step):
        if step in (0, 3):
            loss_of(model(batch(rank, step))).backward()
        if step > 0:
            model.finish_grad_sync()

    Twins(rank, Stack(dtype=torch.bfloat16)).train(program, zeroing=zeroing)


@on_ranks(2)
def test_finish_reduces_gradients_that_the_user_assigned(rank):
    model = wrap(nn.Linear(1, 1).to(rank.device))
    model.weight.grad = torch.full_like(model.weight, 4.0 * rank.index)
    model.finish_grad_sync()
    assert model.weight.grad.item() == 2 and model.bias.grad is None


@on_ranks(2)
def test_a_rank_skips_the_backward_of_two_wrappers(rank):
    towers = [Twins(rank, Stack()), Twins(rank, Stack())]
    for step in range(3):
        for first, second in ([t.wrapped for t in towers], [t.plain for t in towers]):
            if rank.index != step:
                loss_of(second(first(batch(rank, step)))).backward()
            first.finish_grad_sync()
            second.finish_grad_sync()
        for tower in towers:
            tower.check()
            tower.zero()


@on_ranks(2, 3)
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("where", ["backward", "checkpoint", "no_sync", "forward"])
def test_one_rank_aborts(rank, setup, where):
    twins = Twins(rank, Stack(), setup)
    model = twins.wrapped
    reentrant = where == "checkpoint"
    twins.train(lambda model, step: loss_of(model(batch(rank), None, reentrant)).backward(), 2)
    with aborted():
        if rank.index != 1:
            loss_of(model(batch(rank))).backward()
        else:
            with (
                pytest.raises(MemoryError),
                model.no_sync() if where == "no_sync" else contextlib.nullcontext(),
            ):
                fail() if where == "forward" else failing_loss(rank, model, reentrant).backward()
            model.abort_step()
    assert_no_gradients(model)
    twins.train(normal_step(rank), steps=2)


@on_ranks(2, 3)
@pytest.mark.parametrize("finish", ["nowhere", "inside the try", "after it"])
def test_an_abort_in_loops_that_call_finish(rank, finish):
    twins = Twins(rank, Stack())
    model = twins.wrapped
    with aborted():
        try:
            (
                failing_loss(rank, model) if rank.index == 0 else loss_of(model(batch(rank)))
            ).backward()
            if finish == "inside the try":
                model.finish_grad_sync()
        except MemoryError:
            model.abort_step()
    if finish == "after it":
        model.finish_grad_sync()
    assert_no_gradients(model)
    torch.optim.SGD(model.parameters()).step()
    dist.barrier()

    def program(model, step):
        if rank.index != step:
            loss_of(model(batch(rank, step))).backward()
        model.finish_grad_sync()

    twins.train(program)


@on_ranks(2)
@pytest.mark.parametrize("order", [1, -1])
def test_a_rank_aborts_two_groups_in_either_order(rank, order):
    groups = [dist.new_group(timeout=timedelta(seconds=20)) for _ in range(2)]
    first, second = (wrap(Stack().to(rank.device), process_group=group) for group in groups)
    with aborted():
        if rank.index == 0:
            loss_of(second(first(batch(rank)))).backward()
        else:
            for model in [first, second][::order]:
                model.abort_step()
    assert_no_gradients(first), assert_no_gradients(second)


@on_ranks(1, 2)
def test_all_ranks_abort(rank):
    twins = Twins(rank, Stack(), "late")
    with pytest.raises(MemoryError):
        failing_loss(rank, twins.wrapped).backward()
    with aborted():
        twins.wrapped.abort_step()
    assert_no_gradients(twins.wrapped)
    twins.train(normal_step(rank))


@on_ranks(2)
@pytest.mark.parametrize("bypass", [False, True])
def test_going_on_without_an_abort_raises(rank, bypass):
    twins = Twins(rank, Stack())
    model = twins.wrapped
    with pytest.raises(MemoryError):
        failing_loss(rank, model).backward()
    with pytest.raises(RuntimeError, match=r"Call abort_step\(\)"):
        loss_of((model.module if bypass else model)(batch(rank))).backward()
    with aborted():
        model.abort_step()
    twins.train(normal_step(rank))


@on_ranks(2)
@pytest.mark.parametrize("keep_graph", [False, True])
def test_a_failure_right_after_a_nested_backward_is_noticed(rank, keep_graph):
    twins = Twins(rank, Stack())
    module = twins.wrapped.module

    def nested_then_fail():
        with torch.enable_grad():
            loss_of(module(batch(rank))).backward()
        fail()

    loss = in_backward(batch(rank), nested_then_fail).sum()
    with contextlib.suppress(MemoryError):
        loss.backward()
    if not keep_graph:
        del loss
    with pytest.raises(RuntimeError, match=r"abort_step\(\)"):
        loss_of(module(batch(rank))).backward()
    with aborted():
        twins.wrapped.abort_step()
    twins.train(normal_step(rank))


@on_ranks(1, 2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_failure_that_no_other_rank_waits_for_needs_no_abort(rank, dtype):
    twins = Twins(rank, Stack(dtype=dtype), "triton")
    with (
        pytest.raises(MemoryError),
        twins.wrapped.no_sync() if rank.world > 1 else contextlib.nullcontext(),
    ):
        failing_loss(rank, twins.wrapped).backward()
    twins.zero()
    twins.train(normal_step(rank))


@on_ranks(2)
def test_wrapping_anew_after_a_failed_backward(rank):
    module = Stack().to(rank.device)
    model = wrap(module)
    with contextlib.suppress(MemoryError):
        failing_loss(rank, model).backward()
    del model
    module.zero_grad()
    Twins(rank, module).train(normal_step(rank))


@on_ranks(2, 3)
@pytest.mark.parametrize("zeroing", ZEROING_STYLES)
def test_a_rank_spends_a_whole_step_in_no_sync(rank, zeroing):
    twins = Twins(rank, Stack())
    model = twins.wrapped
    twins.train(normal_step(rank), 1, zeroing)
    if rank.index == 1:
        with model.no_sync():
            loss_of(model(batch(rank))).backward()
        torch.optim.SGD(model.parameters()).step()
        twins.zero(zeroing)
    with pytest.raises(RuntimeError, match=r"different steps.*\d on rank 1\."):
        loss_of(model(batch(rank))).backward()
    assert_no_gradients(model)


@on_ranks(2)
def test_an_extra_backward_on_one_rank_is_found_by_its_optimizer_steps(rank):
    model = wrap(Stack().to(rank.device))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loss_of(model.module(batch(rank))).backward()
    if rank.index == 1:
        optimizer.step()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="Optimizer steps taken: 0 on rank 0; 1 on rank 1"):
        loss_of(model(batch(rank))).backward()


@on_ranks(2)
def test_finish_after_a_failed_microbatch_reduces_the_earlier_ones(rank):
    twins = Twins(rank, Stack())
    with twins.wrapped.no_sync():
        twins.run(lambda model: loss_of(model(batch(rank))).backward())
        with pytest.raises(MemoryError):
            loss_of(twins.wrapped(in_backward(batch(rank), fail), [])).backward()
    twins.wrapped.finish_grad_sync()
    twins.check()


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("hook", ["after accumulation", "before the node", "after the node"])
def test_a_failure_around_accumulation_keeps_the_earlier_microbatches(rank, dtype, hook):
    weight = nn.Parameter(torch.ones(3, dtype=dtype, device=rank.device))
    model = wrap(nn.ParameterList([weight]))
    node = torch.autograd.graph.get_gradient_edge(weight).node
    register = {
        "after accumulation": weight.register_post_accumulate_grad_hook,
        "before the node": node.register_prehook,
        "after the node": node.register_hook,
    }[hook]
    with model.no_sync():
        (weight * 100).sum().backward()
        if rank.index == 0:
            with register(lambda *_: fail()), pytest.raises(MemoryError):
                (weight * 10).sum().backward()
            assert weight.grad is not None
    (weight * 2).sum().backward()
    assert weight.grad.tolist() in ([102] * 3, [107] * 3)


@on_ranks(1)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zeroing_right_after_a_failure_in_accumulation_lasts(rank, set_to_none):
    """On a device this is a race with autograd's thread, hence the many tries."""
    model = wrap(nn.Linear(1, 1).to(rank.device))
    x = torch.ones(1, device=rank.device)
    for _ in range(50):
        model(x * 100).backward()
        with model.weight.register_post_accumulate_grad_hook(lambda _: fail()):
            with contextlib.suppress(MemoryError):
                model(x).backward()
        model.zero_grad(set_to_none)
        model(x).backward()
        assert model.weight.grad == 1


@on_ranks(2)
@pytest.mark.parametrize("zeroing", ZEROING_STYLES)
def test_one_rank_drops_a_microbatch(rank, zeroing):
    twins = Twins(rank, Stack())
    for step in range(3):
        with twins.wrapped.no_sync():
            twins.run(lambda model: loss_of(model(batch(rank, 7))).backward())
        if rank.index == step:
            twins.zero(zeroing)
        twins.train(normal_step(rank), steps=1)


@on_ranks(2)
def test_step_aborted_guards_a_grad_scaler(rank):
    model = wrap(Stack().to(rank.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(rank.device.type)
    skipped = []
    with aborted():
        for step in range(3):
            broken = (step, rank.index) == (1, 1)
            try:
                scaler.scale(
                    failing_loss(rank, model) if broken else loss_of(model(batch(rank)))
                ).backward()
            except MemoryError:
                model.abort_step()
            model.finish_grad_sync()
            skipped.append(model.step_aborted)
            if not model.step_aborted:
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()
    assert skipped == [False, True, False]
    rank.assert_same_everywhere(model.parameters())


@on_ranks(2)
def test_finish_on_one_rank_alone_never_serves_a_second_step(rank):
    model = wrap(Stack().to(rank.device))
    if rank.index == 0:
        loss_of(model(batch(rank))).backward()
        torch.optim.SGD(model.parameters()).step()
        model.zero_grad()
    with pytest.raises(RuntimeError, match="different steps"):
        model.finish_grad_sync() if rank.index else loss_of(model(batch(rank))).backward()


@on_ranks(3)
@pytest.mark.parametrize("stage", ["construction", "sync"])
def test_a_stall_names_the_missing_rank_within_the_timeout(rank, stage):
    group = dist.new_group(timeout=timedelta(seconds=6))
    module = Stack().to(rank.device)
    model = wrap(module, process_group=group) if stage == "sync" else None
    if rank.index != 1:
        # A Gloo error in place of ours would mean that the timeout came first.
        with pytest.raises(RuntimeError, match=r"for rank 1\.|Missing: rank 1\..*no answer"):
            loss_of(model(batch(rank))).backward() if model else wrap(module, process_group=group)
        if model:
            with pytest.raises(RuntimeError, match="can no longer sync gradients"):
                model(batch(rank))
    dist.barrier()


@on_ranks(2)
def test_a_slow_rank_is_no_fault(rank):
    def program(model, step):
        time.sleep(0.5 * rank.index)
        loss_of(model(batch(rank, step))).backward()

    Twins(rank, Stack()).train(program, steps=1)


@on_ranks(2)
def test_only_rank_0_evaluates_with_batch_norm(rank):
    module = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))
    twins = Twins(rank, module, "late")
    model = twins.wrapped
    for _ in range(2):
        twins.train(normal_step(rank), steps=2)
        rank.assert_same_everywhere(model.buffers())
        before = collectives_of(model)
        if rank.index == 0:
            model.eval()(batch(rank))
            with torch.no_grad():
                model.train()(batch(rank))
        assert collectives_of(model) == before


@on_ranks(2)
def test_a_wrapper_deleted_on_one_rank_only(rank):
    group = dist.new_group()
    kept, dropped = (wrap(Stack().to(rank.device), process_group=group) for _ in range(2))
    if rank.index == 1:
        dropped = None
    with pytest.raises(RuntimeError, match="deleted on one rank"):
        loss_of((dropped or kept)(batch(rank))).backward()


@on_ranks(1)
@pytest.mark.parametrize("call", ["finish_grad_sync", "zero_grad_buffer", "abort_step"])
def test_calls_from_inside_backward_are_refused(rank, call):
    model = wrap(Stack().to(rank.device))
    with pytest.raises(RuntimeError, match=rf"{call}\(\) is not possible inside backward"):
        loss_of(model(in_backward(batch(rank), getattr(model, call)))).backward()


@on_ranks(2)
@pytest.mark.parametrize("wire", [torch.float32, torch.bfloat16])
def test_a_backward_that_raised_in_inference_mode_is_aborted_outside_it(rank, wire):
    model = wrap(Stack().to(rank.device), wire_dtype=wire)
    loss = loss_of(model(batch(rank))) if rank.index else failing_loss(rank, model)
    with aborted():
        try:
            with torch.inference_mode():
                loss.backward()
        except MemoryError:
            model.abort_step()
    assert_no_gradients(model)
    normal_step(rank)(model, 1)
    rank.assert_same_everywhere(param.main_grad for param in model.parameters())
