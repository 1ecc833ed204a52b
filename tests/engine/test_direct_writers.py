"""Layers that add their weight gradient straight into main_grad, as Megatron's fused ones do."""

import pytest
import simulator
import torch
from support.fused import FusedStack
from support.oracle import ALL_SETUPS, ZEROING_STYLES, Twins, batch, loss_of, wrap
from support.ranks import on_ranks

WEIGHTS = [f"layers.{index}.weight" for index in range(6)]


def step_with(rank, route_of, **options):
    return lambda model, step: loss_of(
        model(batch(rank, step), route_of(step), **options)
    ).backward()


@on_ranks(2, 3)
@pytest.mark.parametrize("setup", ALL_SETUPS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_declared_writers_that_go_unused_by_turns(rank, setup, reentrant):
    twins = Twins(rank, FusedStack(), setup, direct_grad_params=WEIGHTS)
    twins.train(
        step_with(rank, lambda step: [0, 1 + (step + rank.index) % 4, 5], reentrant=reentrant)
    )


@on_ranks(2)
@pytest.mark.parametrize("zeroing", ZEROING_STYLES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_microbatches_with_zeroing_between_forward_and_backward(rank, zeroing, dtype):
    twins = Twins(rank, FusedStack(dtype=dtype), "late", direct_grad_params=WEIGHTS)
    for step in range(3):
        models = (twins.wrapped, twins.plain)
        with twins.wrapped.no_sync():
            losses = [loss_of(model(batch(rank, step))) for model in models]
        twins.zero(zeroing)
        for model, loss in zip(models, losses, strict=True):
            loss.backward()
            loss_of(model(batch(rank, step + 5), [step, 5])).backward()
        twins.check()


@on_ranks(2)
@pytest.mark.parametrize("setup", ALL_SETUPS)
@pytest.mark.parametrize("dummies", [False, True])
def test_a_tied_writer_gets_an_ordinary_gradient_too(rank, setup, dummies):
    module = FusedStack()
    for layer in module.layers if dummies else ():
        layer.weight.grad_added_to_main_grad = False
    module.layers[5].weight.zero_out_wgrad = True
    twins = Twins(rank, module, setup, direct_grad_params=[] if dummies else WEIGHTS)
    reports = twins.train(step_with(rank, lambda step: [-5, *range(6)]))
    assert all(bucket.left_early for bucket in reports[-1].buckets)


@on_ranks(1)
@pytest.mark.parametrize("route", [[1], [-1, 1]], ids=["alone", "tied"])
def test_an_undeclared_writer_raises(rank, route):
    twins = Twins(rank, FusedStack())
    with pytest.raises(RuntimeError, match=r"'layers\.1\.weight'.*direct_grad_params"):
        loss_of(twins.wrapped(batch(rank), route)).backward()


@on_ranks(1)
@simulator.excusing("race", "by aten::add_ on")
def test_a_write_after_the_launch_raises(rank):
    twins = Twins(rank, FusedStack(), direct_grad_params=WEIGHTS)
    twins.train(step_with(rank, lambda step: range(6), reentrant=True), steps=2)
    with pytest.raises(RuntimeError, match=r"'layers\.5\.weight' after its bucket was launched"):
        loss_of(twins.wrapped(batch(rank), [5, *range(6)], reentrant=True)).backward()


@on_ranks(1)
def test_a_bypassed_wrapper_needs_zero_grad_buffer(rank):
    def program(model, step):
        loss_of(model.module(batch(rank, step))).backward()

    twins = Twins(rank, FusedStack(), direct_grad_params=WEIGHTS)
    twins.train(program, zeroing="buffer")
    with pytest.raises(RuntimeError, match=r"call zero_grad_buffer\(\)"):
        twins.train(program, zeroing="none")


@on_ranks(1)
@pytest.mark.parametrize("setup", ["plain", "triton"])
def test_a_refused_backward_leaves_no_old_gradient_in_the_slots_before_the_culprit(rank, setup):
    twins = Twins(rank, FusedStack(), setup, direct_grad_params=WEIGHTS)
    program = step_with(rank, lambda step: range(6))
    program(twins.wrapped, 0)
    loss = loss_of(twins.wrapped(batch(rank)))
    twins.zero()
    for layer in twins.wrapped.module.layers[2:4]:
        layer.weight.main_grad.zero_()
    with pytest.raises(RuntimeError, match="may already have added"):
        loss.backward()
    twins.train(program, steps=1)


@on_ranks(2)
def test_a_refused_backward_leaves_local_sums_to_be_synced(rank):
    twins = Twins(rank, FusedStack(dtype=torch.bfloat16), direct_grad_params=WEIGHTS)
    with twins.wrapped.no_sync():
        twins.run(lambda model: loss_of(model(batch(rank))).backward())
    with pytest.raises(RuntimeError, match="may already have added"):
        twins.wrapped.module.layers[0].weight.sum().backward()
    twins.wrapped.finish_grad_sync()
    twins.check()


@on_ranks(1)
@pytest.mark.parametrize("route", [[-1, 1], [1, -1]], ids=str)
def test_a_tied_writer_whose_placeholder_is_not_zeros_raises(rank, route):
    module = FusedStack()
    module.layers[1].weight.grad_added_to_main_grad = False
    twins = Twins(rank, module)
    twins.train(step_with(rank, lambda step: [1, 1]), steps=1)
    with pytest.raises(RuntimeError, match=r"'layers\.1\.weight'.*zero_out_wgrad"):
        loss_of(twins.wrapped(batch(rank), route)).backward()


@on_ranks(2)
@pytest.mark.parametrize("setup", ALL_SETUPS)
def test_an_unfrozen_writer_has_a_main_grad_in_its_first_backward(rank, setup):
    module = FusedStack()
    module.layers[2].requires_grad_(False)
    twins = Twins(rank, module, setup, direct_grad_params=WEIGHTS)
    twins.train(step_with(rank, lambda step: [0, 1]), steps=1)
    twins.run(lambda model: model.module.layers[2].requires_grad_())

    def program(model, step):
        with model.no_sync():
            loss = loss_of(model(batch(rank, step), [0, 2]))
            assert model is twins.plain or hasattr(module.layers[2].weight, "main_grad")
            loss.backward()
        loss_of(model(batch(rank, step + 5), [2 * rank.index])).backward()

    twins.train(program, steps=2)


class KeepsMainGrad(torch.autograd.Function):
    """Megatron's linear takes `main_grad` in forward, and puts it back in backward."""

    @staticmethod
    def forward(ctx, weight, fused=True):
        ctx.weight, ctx.main_grad, ctx.fused = weight, weight.main_grad, fused
        return weight.sum()

    @staticmethod
    def backward(ctx, grad):
        weight = ctx.weight
        if not ctx.fused:
            return grad.expand_as(weight), None
        weight.main_grad = ctx.main_grad.add_(grad)
        weight.grad_added_to_main_grad = True
        return torch.full_like(weight, torch.nan), None


class AnotherKind(KeepsMainGrad):
    pass


def fused_model(rank, forward, frozen=False):
    module = torch.nn.Linear(1, 1).to(rank.device)
    module.forward = lambda: forward(module.weight) + module.bias.sum()
    module.weight.requires_grad_(not frozen)
    return wrap(module, direct_grad_params=["weight"]), module.weight.requires_grad_()


@on_ranks(2)
def test_a_layer_keeps_the_main_grad_of_an_unfrozen_weight_across_a_sync(rank):
    model, weight = fused_model(rank, lambda w: KeepsMainGrad.apply(w, True), frozen=True)
    for _ in range(3):
        for loss in [model(), model()]:
            loss.backward()
        assert weight.grad == 2
        model.zero_grad()


@on_ranks(1)
def test_a_weight_in_two_fused_layers_and_in_one_that_does_not_fuse(rank):
    model, weight = fused_model(
        rank, lambda w: KeepsMainGrad.apply(w, True) + AnotherKind.apply(w, True)
    )
    model().backward()
    assert weight.grad == 2
    model, _ = fused_model(
        rank, lambda w: KeepsMainGrad.apply(w, True) + KeepsMainGrad.apply(w, False)
    )
    with pytest.raises(RuntimeError, match="zero_out_wgrad"):
        model().backward()
