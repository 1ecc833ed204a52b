"""A step reads `.grad` again only if something has happened to it, and must notice all of that."""

import collections
import copy

import pytest
import torch
from support.oracle import Stack, Twins, batch, loss_of, wrap
from support.ranks import on_ranks
from support.stepping import LR, assert_identical, fused, train


def drop(weight):
    weight.grad = None


def replace(weight):
    weight.grad = torch.ones_like(weight)


def repoint(weight):
    weight.grad.data = torch.ones_like(weight)


def transpose_through_data(weight):
    weight.grad.data = weight.grad.data.t()


def scale(weight):
    weight.grad.mul_(-2)


def change_memory_format(weight):
    weight.data = weight.data.t().contiguous().t()


def unfreeze(weight):
    weight.requires_grad_()


USED, UNUSED, FROZEN = range(3)
ON_USED = (drop, replace, repoint, transpose_through_data, scale, change_memory_format)
EDITS = [(USED, edit) for edit in ON_USED]
EDITS += [(UNUSED, replace), (UNUSED, change_memory_format), (FROZEN, unfreeze)]


@on_ranks(1)
@pytest.mark.parametrize(("layer", "edit"), EDITS, ids=lambda value: getattr(value, "__name__", ""))
def test_one_edit_after_backward(rank, layer, edit):
    plain = Stack(3).to(rank.device)
    plain.layers[FROZEN].requires_grad_(False)
    model = wrap(copy.deepcopy(plain))
    ours = fused(model.parameters(), unused_as_zero=True)
    theirs = torch.optim.AdamW(plain.parameters(), lr=LR)
    for step in range(3):
        # A parameter that is unfrozen takes part from the next sync on.
        trainable = [param for param in plain.parameters() if param.requires_grad]
        for called, module in ((model, model.module), (plain, plain)):
            loss_of(called(batch(rank, step), [USED])).backward()
            if step == 1:
                edit(module.layers[layer].weight)
        for param in trainable:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))


@on_ranks(1)
def test_a_write_into_the_main_grad_of_an_unused_parameter_is_no_gradient(rank):
    model = wrap(Stack(2).to(rank.device))
    optimizer = fused(model.parameters(), unused_as_zero=True, weight_decay=0)
    weight = model.module.layers[UNUSED].weight
    before = weight.detach().clone()
    loss_of(model(batch(rank), [USED])).backward()
    weight.main_grad.fill_(1)
    optimizer.step()
    assert torch.equal(weight, before)


@on_ranks(2)
def test_a_step_puts_back_the_hooks_that_a_users_hook_has_removed(rank):
    twins = Twins(rank, Stack(2))
    module, optimizer = twins.wrapped.module, fused(twins.wrapped.parameters())
    loss_of(twins.wrapped(batch(rank))).backward()
    for param in module.parameters():
        param.register_hook(lambda _: None)
    optimizer.step()
    optimizer.zero_grad()
    twins.plain.module.load_state_dict(module.double().float().state_dict())
    twins.run(lambda model: loss_of(model.module(batch(rank, 1))).backward())
    twins.check()


@on_ranks(1)
@pytest.mark.parametrize("kind", [collections.UserDict, collections.OrderedDict])
def test_state_may_be_any_mapping(rank, kind):
    models = [wrap(Stack(2, torch.bfloat16).to(rank.device)) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [fused(model.parameters()) for model in models]
    optimizers[1].state = kind({param: kind() for param in models[1].parameters()})
    for model, optimizer in zip(models, optimizers, strict=True):
        train(rank, model, optimizer, range(3))
    assert_identical(*(model.state_dict() for model in models))
