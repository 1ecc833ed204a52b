"""A `.grad` that Python has never seen is used again. Most other tests look, and so end that."""

import gc
import weakref

import pytest
import torch
from support.oracle import Stack, Twins, assert_reduced, batch, loss_of
from support.ranks import on_ranks
from support.stepping import fused, train

from gradbuf._engine import owner_of


def step_unseen(rank, twins, step, route=None):
    for param in twins.wrapped.parameters():
        param.grad = None
    twins.plain.totals.clear()
    twins.run(lambda model: loss_of(model(batch(rank, step), route)).backward())
    named = twins.wrapped.module.named_parameters()
    for (name, param), mean in zip(named, twins.plain.means(), strict=True):
        if mean is not None:
            assert_reduced(name, param, mean)


def is_kept(param):
    """`.grad` and its Python object are the other two owners."""
    return param.grad._use_count() == 3


def warmed_up(rank):
    twins = Twins(rank, Stack(2))
    for step, route in enumerate([None, [rank.index], [0], None]):
        step_unseen(rank, twins, step, route)
    return twins, twins.wrapped.module.layers[0].weight


@on_ranks(2)
def test_it_is_kept_until_it_is_seen(rank):
    twins, weight = warmed_up(rank)
    assert is_kept(weight)
    twins.check()
    for step in range(2):
        step_unseen(rank, twins, step)
    assert not is_kept(weight)
    twins.check()


@on_ranks(1)
def test_gradbufs_adamw_does_not_look(rank):
    model = Twins(rank, Stack(2)).wrapped
    train(rank, model, fused(model.parameters(), max_grad_norm=0.01, loss_scale=4), range(3))
    loss_of(model(batch(rank))).backward()
    assert all(map(is_kept, model.parameters()))


WAYS_TO_SAVE = {
    "itself": lambda grad: grad,
    "view": lambda grad: grad.view(-1),
    "detached": torch.Tensor.detach,
    "data": lambda grad: grad.data,
}


@on_ranks(2)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_one_that_is_saved_keeps_its_values(rank, way):
    twins, weight = warmed_up(rank)
    saved = WAYS_TO_SAVE[way](weight.grad)
    expected = saved.clone()
    for step, route in enumerate([[1], None]):
        step_unseen(rank, twins, 10 + step, route)
        assert torch.equal(saved, expected)
    twins.check()


@on_ranks(2)
def test_nothing_that_was_done_to_one_shows_in_the_next(rank):
    twins, weight = warmed_up(rank)
    weight.grad.was_clipped = True
    weight.grad.t_().requires_grad_()
    old = weakref.ref(weight.grad)
    step_unseen(rank, twins, 10)
    assert old() is None and not vars(weight.grad)
    assert weight.grad.is_contiguous() and not weight.grad.requires_grad
    twins.check()


@on_ranks(2)
@pytest.mark.parametrize("keeps_saved", [False, True])
@pytest.mark.parametrize("edit", ["set_(torch.ones_like(p))", "requires_grad_()", "t_()"])
def test_nor_does_what_torchscript_did(rank, edit, keeps_saved):
    twins, weight = warmed_up(rank)
    source = f"def edit(p):\n  saved = p.grad.detach()\n  p.grad.{edit}\n  return saved\n"
    script = torch.jit.CompilationUnit(source)
    with torch.no_grad():
        saved = script.edit(weight)
    expected, saved = saved.clone(), saved if keeps_saved else None
    step_unseen(rank, twins, 10)
    assert saved is None or torch.equal(saved, expected)
    assert weight.grad.is_contiguous() and not weight.grad.requires_grad
    twins.check()


@on_ranks(2)
def test_it_follows_a_new_memory_format(rank):
    twins, weight = warmed_up(rank)
    weight.grad = None
    weight.data = weight.data.t().contiguous().t()
    step_unseen(rank, twins, 10)
    assert weight.grad.stride() == weight.stride()
    twins.check()


@on_ranks(2)
def test_one_made_in_inference_mode_is_not_used_outside_it(rank):
    twins = Twins(rank, Stack(2))
    with twins.wrapped.no_sync():
        loss_of(twins.wrapped(batch(rank), [rank.index])).backward()
    with torch.inference_mode():
        twins.wrapped.finish_grad_sync()
    step_unseen(rank, twins, 0)
    assert not any(param.grad.is_inference() for param in twins.wrapped.parameters())


@on_ranks(1)
def test_it_does_not_keep_a_released_buffer(rank):
    twins, weight = warmed_up(rank)
    buffer = weakref.ref(owner_of(weight).buffer.segments[0].untyped_storage())
    twins.wrapped.zero_grad_buffer()
    twins.wrapped.release_grad_buffer()
    gc.collect()
    assert buffer() is None
    step_unseen(rank, twins, 10)
    twins.check()
