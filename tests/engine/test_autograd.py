"""The less usual things that autograd accepts."""

import copy
import dataclasses
import threading
import warnings

import pytest
import torch
from support.oracle import SETUPS, Stack, Twins, batch, collectives_of, in_backward, loss_of, wrap
from support.ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint


@on_ranks(2)
def test_autograd_grad_neither_writes_nor_communicates(rank):
    model = wrap(Stack().to(rank.device), "late")
    before = collectives_of(model)
    x = batch(rank)
    grads = torch.autograd.grad(loss_of(model(x)), [x, *model.parameters()])
    assert all(grad.any() for grad in grads)
    assert collectives_of(model) == before and model.report().syncs == 0
    assert all(p.grad is None and not p.main_grad.any() for p in model.parameters())


@on_ranks(2)
def test_backward_with_inputs_reduces_only_those(rank):
    def program(model, step):
        # Rank 1's graph never reaches the named parameter.
        x = batch(rank, step)
        loss = loss_of(model(x, [5] if rank.index else None))
        loss.backward(inputs=[x, model.module.layers[step].weight])

    reports = Twins(rank, Stack()).train(program)
    assert [len(report.unused) for report in reports] == [11] * 4


@on_ranks(2)
def test_a_gradient_penalty(rank):
    def program(model, step):
        x = batch(rank, step)
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        (loss_of(output) + slope.square().sum()).backward()

    Twins(rank, Stack()).train(program)


@on_ranks(2)
def test_create_graph_makes_the_mean_differentiable(rank):
    module = nn.Linear(3, 1, bias=False).to(rank.device)
    plain = copy.deepcopy(module)
    model = wrap(module)
    inputs = rank.gather(rank.randn(3))

    def second_order(net, loss):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*reference cycle")
            loss.backward(create_graph=True)
        penalty = net.weight.grad.square().sum()
        net.weight.grad = None
        penalty.backward()
        return net.weight.grad

    expected = second_order(plain, sum(plain(x).pow(3).sum() for x in inputs) / 2)
    torch.testing.assert_close(
        second_order(model, model(inputs[rank.index]).pow(3).sum()), expected
    )


@on_ranks(2)
def test_backward_from_a_parameter_itself(rank):
    def program(model, step):
        bias = model.module.layers[step].bias
        bias.backward(rank.randn(*bias.shape, seed=step))

    Twins(rank, Stack()).train(program)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@on_ranks(2)
def test_an_undefined_gradient_leaves_the_parameter_unused(rank):
    def program(model, step):
        output = model(batch(rank, step), range(5) if step else None)
        loss_of(_NoGradient.apply(output, model.module.layers[5].weight)).backward()

    assert "layers.5.weight" in Twins(rank, Stack()).train(program)[-1].unused


@on_ranks(2, 3)
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("bypass", [False, True])
def test_checkpoints_within_checkpoints(rank, setup, bypass):
    def program(model, step):
        call = model.module if bypass else model

        def block(x, route):
            return call(x, route, reentrant=True)

        x = checkpoint(block, batch(rank, step), [0, 1, rank.index], use_reentrant=True)
        x = checkpoint(block, x, [3, 4, step], use_reentrant=True)
        loss_of(x).backward()

    assert Twins(rank, Stack(), setup).train(program)[-1].syncs == 4


@on_ranks(2)
def test_non_reentrant_checkpoint_around_the_wrapper(rank):
    def program(model, step):
        x = checkpoint(model, batch(rank, step), [step, 4 + rank.index], use_reentrant=False)
        loss_of(x).backward()

    Twins(rank, Stack()).train(program)


@on_ranks(2)
def test_retained_graph_with_reentrant_checkpoints_and_no_wrapper_call(rank):
    def program(model, step):
        output = model.module(batch(rank, step), reentrant=True)
        for _ in range(3):
            loss_of(output).backward(retain_graph=True)

    assert Twins(rank, Stack()).train(program)[-1].syncs == 12


@on_ranks(2)
def test_a_backward_started_by_a_node_hook(rank):
    def program(model, step):
        inner = loss_of(model.module(batch(rank, step), [0, 1]))
        outer = batch(rank).exp()
        outer.grad_fn.register_hook(lambda *_: inner.backward())
        loss_of(model.module(outer * 2, [2] if rank.index else [])).backward()

    assert Twins(rank, Stack()).train(program)[-1].syncs == 4


@on_ranks(2)
def test_a_layer_is_frozen_and_thawed_again(rank):
    def program(model, step):
        model.module.layers[2].requires_grad_(step != 1)
        loss_of(model(batch(rank, step))).backward()

    reports = Twins(rank, Stack()).train(program)
    assert [len(report.unused) for report in reports] == [0, 2, 0, 0]


@on_ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
def test_a_layer_is_unfrozen_on_one_rank_under_no_sync(rank, setup):
    def program(model, step):
        model.module.layers[2].requires_grad_(step >= 1 and rank.index == 1)
        with model.no_sync():
            loss_of(model(batch(rank, step))).backward()
        loss_of(model(batch(rank, step + 9))).backward()

    module = Stack(dtype=torch.bfloat16)
    module.layers[2].requires_grad_(False)
    Twins(rank, module, setup).train(program)


@on_ranks(2)
def test_a_model_that_is_wholly_frozen_at_first(rank):
    def program(model, step):
        model.requires_grad_(step > 0)
        loss_of(model(batch(rank, step))).backward()

    assert Twins(rank, Stack().requires_grad_(False)).train(program)[-1].syncs == 3


@on_ranks(2)
def test_the_forward_decides_on_the_sync_as_in_torch(rank):
    model = wrap(Stack().to(rank.device))
    with model.no_sync():
        loss = loss_of(model(batch(rank)))
    loss.backward()
    assert model.report().syncs == 0
    loss = loss_of(model(batch(rank)))
    with model.no_sync():
        loss.backward()
        loss_of(model.module(batch(rank))).backward()
    assert model.report().syncs == 1


@dataclasses.dataclass
class Result:
    values: dict


class Boxed(Stack):
    def forward(self, x, route):
        return Result({"hidden": [super().forward(x * 2, route).view(-1)], "count": 3})


@on_ranks(2)
def test_outputs_that_are_nested_and_changed_in_place(rank):
    def program(model, step):
        result = model(batch(rank, step), [] if rank.index else None)
        hidden = result.values["hidden"][0]
        loss_of(hidden.mul_(2) if rank.index else hidden).backward()

    Twins(rank, Boxed()).train(program)


@on_ranks(2, 3)
@pytest.mark.parametrize("setup", SETUPS)
def test_a_rank_leaves_a_whole_wrapper_out(rank, setup):
    towers = [Twins(rank, Stack(), setup) for _ in range(3)]
    for step in range(4):
        for models in ([t.wrapped for t in towers], [t.plain for t in towers]):
            loss_of(models[(step + rank.index) % 2](batch(rank, step))).backward()
        for tower in towers:
            tower.check()
            tower.zero()
    assert [tower.wrapped.report().syncs for tower in towers] == [4, 4, 0]


@on_ranks(2)
def test_generator_and_critic_take_turns(rank):
    generator, critic = Twins(rank, Stack()), Twins(rank, Stack())
    pairs = [(generator.wrapped, critic.wrapped), (generator.plain, critic.plain)]
    for step in range(3):
        for make, judge in pairs:
            loss_of(judge.requires_grad_(True)(make(batch(rank, step)).detach())).backward()
            loss_of(judge.requires_grad_(False)(make(batch(rank, step)))).backward()
        for twins in (generator, critic):
            twins.check()
            twins.zero()
    assert generator.wrapped.report().syncs == critic.wrapped.report().syncs == 3


@on_ranks(2)
@pytest.mark.parametrize("when", ["before wrapping", "after"])
def test_the_users_own_hooks_still_work(rank, when):
    module = nn.Linear(1, 1, bias=False).to(rank.device)
    model = wrap(module) if when == "after" else None
    seen = []
    module.weight.register_hook(lambda grad: grad * 10)
    module.weight.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.item()))
    model = model or wrap(module)
    model(torch.full((1,), 1.0 + rank.index, device=rank.device)).backward()
    assert seen == [10 + 10 * rank.index] and module.weight.grad.item() == 15


@on_ranks(1)
def test_an_optimizer_inside_backward_is_refused(rank):
    model = wrap(Stack().to(rank.device))
    bias = model.layers[0].bias
    bias.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
    with pytest.raises(RuntimeError, match=r"removed the \.grad of 'layers\.0\.bias'"):
        loss_of(model(batch(rank))).backward()


@pytest.mark.cpu_only
@on_ranks(1)
def test_two_backwards_at_once_on_one_group_are_refused(rank):
    first, second = wrap(Stack()), wrap(Stack())
    errors = []

    def other_thread():
        try:
            loss_of(second(batch(rank))).backward()
        except RuntimeError as error:
            errors.append(str(error))

    def meanwhile():
        thread = threading.Thread(target=other_thread)
        thread.start()
        thread.join()

    loss_of(first(in_backward(batch(rank), meanwhile))).backward()
    assert len(errors) == 1 and "two threads ran backward at once" in errors[0]
