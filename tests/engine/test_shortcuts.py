"""The shortcuts of an ordinary backward are taken, and only where nothing could tell."""

import pytest
import torch
from support.fused import FusedStack
from support.main_grad_only import MainGradTwins
from support.oracle import WIDTH, Stack, Twins, batch, in_backward, loss_of, wrap
from support.ranks import on_ranks

BF16 = torch.bfloat16


def accumulate_grad_of(param):
    return torch.autograd.graph.get_gradient_edge(param).node


@on_ranks(2)
@pytest.mark.parametrize("hook", ["post accumulate", "node", "before node", "tensor"])
def test_a_users_hook_sees_the_gradient(rank, hook):
    twins, seen = Twins(rank, Stack(2)), []
    weight = twins.wrapped.module.layers[0].weight
    if hook == "post accumulate":
        weight.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.clone()))
    elif hook == "node":
        accumulate_grad_of(weight).register_hook(lambda _, given: seen.append(given[0].clone()))
    elif hook == "before node":
        accumulate_grad_of(weight).register_prehook(lambda given: seen.append(given[0].clone()))
    else:
        weight.register_hook(lambda grad: seen.append(grad.clone()))
    twins.run(lambda model: loss_of(model(batch(rank))).backward())
    twins.check()
    assert torch.equal(*seen, twins.plain.totals[twins.plain.module.layers[0].weight][0].float())


class _FromScratch(torch.autograd.Function):
    """Hands over a tensor that the next call overwrites."""

    @staticmethod
    def forward(ctx, x, bias, scratch, as_view):
        ctx.scratch, ctx.as_view = scratch, as_view
        return (x + bias).sin()

    @staticmethod
    def backward(ctx, grad):
        ctx.scratch.copy_(grad.sum(0))
        return grad * 2, ctx.scratch[:WIDTH] if ctx.as_view else ctx.scratch, None, None


class SharedScratch(Stack):
    def forward(self, x, as_view=False):
        scratch = x.new_empty(WIDTH)
        for layer in self.layers:
            x = _FromScratch.apply(x, layer.bias, scratch, as_view)
        return x


@on_ranks(1)
def test_a_gradient_that_its_layer_writes_again_is_read_in_time(rank):
    twins = Twins(rank, SharedScratch(3), "triton", bucket_cap_mb=1)
    twins.train(lambda model, step: loss_of(model(batch(rank, step))).backward(), steps=1)


@on_ranks(1)
@pytest.mark.parametrize("hooked", [False, True])
def test_so_is_a_view_of_such_a_gradient(rank, hooked):
    # Plain autograd would keep the view as `.grad`, so it is no oracle here.
    model = Twins(rank, SharedScratch(3), "triton", bucket_cap_mb=1).wrapped
    biases = [layer.bias for layer in model.module.layers]
    for bias in biases if hooked else ():
        bias.register_post_accumulate_grad_hook(lambda _: None)
    for step in range(2):
        model.zero_grad()
        x = batch(rank, step)
        model(x, as_view=True).sum().backward()
        assert [bias.main_grad[0].item() / len(x) for bias in biases] == [4, 2, 1]


class _DoublesInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(2)


@on_ranks(1)
def test_a_first_gradient_whose_memory_changes_later_is_cast_again(rank):
    model = wrap(torch.nn.ParameterList([torch.zeros(4, dtype=BF16)]).to(rank.device))
    (param,) = model.parameters()
    for _ in range(2):
        x = torch.ones(1, 4, dtype=BF16, device=rank.device, requires_grad=True)
        with model.no_sync():
            ((_DoublesInPlace.apply(x) + param.unsqueeze(0)) * 3).sum().backward()
    assert param.main_grad.tolist() == 4 * [6]


@on_ranks(2)
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("setup", ["plain", "triton"])
def test_grad_is_the_cast_of_the_sum_after_every_microbatch(rank, dtype, setup):
    twins = Twins(rank, Stack(3, dtype), setup)
    for number, route in enumerate([[0, 1], [0, 1, 2], [0, 2], [2, 1, 1]]):
        with twins.wrapped.no_sync():
            twins.run(lambda m, n=number, r=route: loss_of(m(batch(rank, n), r)).backward())
        for param in twins.wrapped.parameters():
            assert param.grad is None or torch.equal(param.grad, param.main_grad.to(dtype))
    twins.run(lambda model: loss_of(model(batch(rank, 9), [rank.index])).backward())
    twins.check()


@on_ranks(1)
def test_a_later_microbatch_writes_each_slot_once(rank):
    model = wrap(Stack(3, BF16).to(rank.device), "reference")
    launches = []
    for _ in range(3):
        with model.no_sync():
            loss_of(model(batch(rank))).backward()
        launches.append(model._engine_group.dense.reducer.launches)
    assert launches == [6] * 3


@on_ranks(1)
@pytest.mark.parametrize("route", [[0], [1]], ids=["used again", "left out"])
def test_an_edit_through_data_between_microbatches_counts(rank, route):
    model = wrap(Stack(2, BF16).to(rank.device))
    bias = model.module.layers[0].bias
    with model.no_sync():
        for _ in range(2):
            loss_of(model(batch(rank), [0, 1])).backward()
        expected = bias.main_grad.clone()
        bias.grad.data[0] = expected[0] = 5
        model(batch(rank), route).mul(0).sum().backward()
    assert torch.equal(bias.main_grad, expected) and torch.equal(bias.grad, expected.to(BF16))


@on_ranks(1)
def test_a_grad_that_the_graph_has_saved_stays_as_it_is_until_backward_ends(rank):
    model = wrap(Stack(2, BF16).to(rank.device))
    bias, seen = model.module.layers[1].bias, []
    with model.no_sync():
        loss_of(model(batch(rank))).backward()
        saved, before = bias.grad, bias.grad.clone()
        loss_of(model(in_backward(batch(rank), lambda: seen.append(saved.clone())))).backward()
    assert torch.equal(*seen, before) and torch.equal(bias.grad, bias.main_grad.to(BF16))


@on_ranks(1)
def test_biases_beside_fused_weights_share_a_launch(rank):
    module = FusedStack()
    module.gradient_accumulation_fusion = True
    twins = MainGradTwins(rank, module, "triton", bucket_cap_mb=1)
    launches = []

    def program(model, step):
        with model.no_sync():
            loss_of(model(batch(rank, step))).backward()
        if model is twins.wrapped:
            launches.append(model._engine_group.dense.reducer.launches)

    twins.train(program, steps=3)
    assert launches[1:] == [1, 1]


def bytes_in_messages(rank):
    model = wrap(Stack(), bucket_cap_mb=1)
    with torch.profiler.profile(record_shapes=True) as profile:
        loss_of(model(batch(rank))).backward()
    events = profile.profiler.kineto_results.events()
    messages = [e for e in events if e.name() == "gloo:all_to_all" and e.dtypes()[0] == "int"]
    # Each rank sends a copy to each. The profiler lists events by thread, and Gloo has several.
    return sorted(4 * torch.Size(event.shapes()[0]).numel() // rank.world for event in messages)


@pytest.mark.cpu_only
def test_the_messages_of_a_sync_do_not_grow_with_the_ranks(pools):
    two, four = (pools.run(world, bytes_in_messages)[0] for world in (2, 4))
    assert len(two) == 2 and two == four
