"""No optimizer steps on gradients that should have been reduced, and local training stays local."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from support.oracle import Stack, batch, loss_of, owned, wrap
from support.ranks import on_ranks
from support.split_model import groups_for
from support.stepping import fused, mixed
from torch import nn

SGD = functools.partial(torch.optim.SGD, lr=1)
BUILDERS = {
    "stock": SGD,
    "mixed": functools.partial(mixed, inner=SGD),
    "sharded": functools.partial(mixed, inner=SGD, shard=True),
}


def zeros(rank, dtype=torch.float32):
    module = nn.ParameterDict({"w": torch.zeros(300, dtype=dtype), "unused": torch.zeros(2)})
    return wrap(module.to(rank.device)), module["w"]


def add_to_grad(param, value):
    if param.grad is None:
        param.grad = torch.full_like(param, value)
    else:
        param.grad += torch.full_like(param, value)


@on_ranks(2)
@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("after_a_backward", [False, True])
def test_a_step_reduces_what_was_assigned(rank, kind, dtype, after_a_backward):
    model, weight = zeros(rank, dtype)
    optimizer = BUILDERS[kind](model.parameters())
    if after_a_backward:
        (weight * 0).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    for step, set_to_none in enumerate((True, False, False, True), 1):
        add_to_grad(weight, 1 + 2 * rank.index)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        assert (weight == -2 * step).all() and model.module["unused"].grad is None


@on_ranks(2)
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure_assigns_the_gradients(rank, by_keyword):
    model, weight = zeros(rank)
    optimizer = SGD(model.parameters())

    def closure():
        add_to_grad(weight, 1 + 2 * rank.index)
        return 7

    assert (optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)) == 7
    assert (weight == -2).all()


@on_ranks(2)
@pytest.mark.parametrize("kind", ["stock", "mixed"])
@pytest.mark.parametrize("reached", [False, True], ids=["detached", "reached by both"])
@pytest.mark.parametrize("zeroing", ["before forward", "after forward", "in place"])
def test_one_part_trains_by_backward_and_another_by_assignment(rank, kind, reached, zeroing):
    model = wrap(Stack(2).to(rank.device))
    parts = [list(layer.parameters()) for layer in model.layers]
    first, second = map(BUILDERS[kind], parts)
    for step in range(3):
        loss_of(model(batch(rank, step), [1, 0] if reached else [0])).backward()
        first.step()
        first.zero_grad()
        if zeroing != "after forward":
            second.zero_grad(set_to_none=zeroing != "in place")
        loss = loss_of(model(batch(rank, step + 5)))
        if zeroing == "after forward":
            second.zero_grad()
        grads = torch.autograd.grad(loss, parts[1])
        means = [sum(rank.gather(grad)) / 2 for grad in grads]
        expected = [param.detach() - mean for param, mean in zip(parts[1], means, strict=True)]
        for param, grad in zip(parts[1], grads, strict=True):
            param.grad = grad if param.grad is None else param.grad.add_(grad)
        second.step()
        second.zero_grad(set_to_none=zeroing != "in place")
        torch.testing.assert_close(parts[1], expected)


@on_ranks(2)
def test_finish_reduces_a_grad_that_was_zeroed_in_place_and_refilled(rank):
    model = wrap(Stack(1).to(rank.device))
    bias = model.layers[0].bias
    loss_of(model(batch(rank))).backward()
    model.zero_grad(set_to_none=False)
    model(batch(rank))
    add_to_grad(bias, 1 + 2 * rank.index)
    model.finish_grad_sync()
    assert (bias.grad == 2).all()


class Product(nn.ParameterDict):
    """The gradient of each weight is the input."""

    __call__ = nn.Module.__call__

    def __init__(self, rank):
        super().__init__({name: torch.zeros((), device=rank.device) for name in "ab"})

    def forward(self, slope):
        return (self["a"] + self["b"]) * slope


def assign(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()


@on_ranks(2)
@pytest.mark.parametrize("in_place", [False, True])
def test_two_optimizers_are_assigned_to_in_turn(rank, in_place):
    model = wrap(Product(rank))
    params = list(model.parameters())
    optimizers = [SGD([param]) for param in params]
    for step in range(1, 4):
        grads = torch.autograd.grad(model(1 + 2 * rank.index), params)
        for param, grad, optimizer in zip(params, grads, optimizers, strict=True):
            param.grad = param.grad.copy_(grad) if in_place and step > 1 else grad.clone()
            optimizer.step()
            assert param == -2 * step


@on_ranks(2)
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("synced", [False, True])
def test_assigning_after_a_backward_that_was_thrown_away(rank, set_to_none, synced):
    model = wrap(Product(rank))
    params = list(model.parameters())
    optimizer = SGD(params)
    with contextlib.nullcontext() if synced else model.no_sync():
        model(100).backward()
    for step in (1, 2):
        optimizer.zero_grad(set_to_none)
        grads = torch.autograd.grad(model(1 + 2 * rank.index), params)
        for param, grad in zip(params, grads, strict=True):
            add_to_grad(param, float(grad))
        optimizer.step()
        assert all(param == -2 * step for param in params)


@on_ranks(2)
def test_assigning_to_a_parameter_that_was_unfrozen(rank):
    module = Product(rank)
    weight = module["a"].requires_grad_(False)
    model = wrap(module)
    assign([weight], torch.autograd.grad(model(0) + weight.requires_grad_() * rank.index, [weight]))
    SGD([weight]).step()
    assert weight == -0.5


@on_ranks(2)
def test_a_rank_has_nothing_to_assign_or_only_zeros(rank):
    model = wrap(Product(rank))
    params = list(model.parameters())
    optimizer = SGD(params, lr=0, momentum=0)
    for step in range(4):
        if step != 1 + rank.index:
            assign(params, torch.autograd.grad(model(2 * rank.index * (1 + step)), params))
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 1
    assert all(param == -(2 + 0 + 4) for param in params)


@on_ranks(2, 3)
@pytest.mark.parametrize("kind", ["stock", "mixed"])
@pytest.mark.parametrize("zeroes", [True, False])
def test_assigning_under_join(rank, kind, zeroes):
    model = wrap(Product(rank))
    params = list(model.parameters())
    optimizer = BUILDERS[kind](params)
    with model.join():
        for _ in range(2 if rank.index else 1):
            assign(params, torch.autograd.grad(model(6), params))
            optimizer.step()
            if zeroes:
                optimizer.zero_grad()
    assert all(param == -12 + 6 / rank.world for param in params)


class Bystander(torch.optim.Optimizer):
    """Like a distributed Muon, it fills in the gradients of its own rank's parameters."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is None and dist.get_rank() == 0:
                param.grad = torch.zeros_like(param)


@on_ranks(2)
@pytest.mark.parametrize("deed", ["a forward", "a second optimizer", "filling in"])
def test_what_one_rank_does_alone_starts_no_sync(rank, deed):
    module = Product(rank)
    module["unused"] = torch.zeros((), device=rank.device)
    model = wrap(module)
    params = [module["a"], module["b"]]
    optimizer, average, filler = SGD(params), Bystander(params), Bystander([module["unused"]])
    for step in range(1, 4):
        model(1 + 2 * rank.index).backward()
        module["a"].grad.mul_(4)
        if deed == "a forward" and rank.index == 0:
            model(0)
        if deed == "filling in":
            filler.step()
        for param in params:
            param.grad = param.grad.clamp(max=2) if step % 2 else param.grad.clamp_(max=2)
        optimizer.step()
        if deed == "a second optimizer" and rank.index == 0:
            average.step()
        model.zero_grad()
        assert all(param == -2 * step for param in params) and model.report().syncs == step


@on_ranks(2)
@pytest.mark.parametrize("kind", ["stock", "mixed"])
def test_an_experts_mean_is_edited_before_and_after_a_forward(rank, kind):
    model = wrap(Product(rank), parallel_groups=groups_for(expert=2), expert_params=["a"])
    expert = model.module["a"]
    optimizer = BUILDERS[kind](model.parameters())
    model(16).backward()
    expert.grad.div_(2)
    model(0)
    expert.grad.div_(2)
    optimizer.step()
    assert expert == -2


@on_ranks(2)
def test_an_ordinary_step_with_edited_gradients_syncs_once(rank):
    model, weight = zeros(rank)
    optimizer = SGD(model.parameters())
    for step in range(1, 4):
        (weight * (1 + 2 * rank.index)).sum().backward()
        weight.grad = weight.grad / 2
        optimizer.step()
        model.zero_grad()
        assert (weight == -step).all() and model.report().syncs == step


@on_ranks(2)
@pytest.mark.parametrize("step_inside", [False, True])
def test_training_under_no_sync_stays_local(rank, step_inside):
    model, weight = zeros(rank)
    optimizer = SGD(model.parameters())
    for step in range(1, 3):
        with model.no_sync():
            (weight * (1 + rank.index)).sum().backward()
            if step_inside:
                optimizer.step()
        if not step_inside:
            optimizer.step()
        optimizer.zero_grad()
        assert (weight == -step * (1 + rank.index)).all()


@pytest.mark.cpu_only
@on_ranks(2)
def test_post_local_sgd_gives_what_it_does_under_torchs_ddp(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    alone, _ = dist.new_subgroups(1)
    module = Stack(2)
    models = [nn.parallel.DistributedDataParallel(copy.deepcopy(module)), wrap(module)]
    for model in models:
        model.register_comm_hook(hooks.PostLocalSGDState(None, alone, 2), hooks.post_localSGD_hook)
        optimizer = PostLocalSGDOptimizer(SGD(model.parameters()), PeriodicModelAverager(3, 2))
        for step in range(7):
            loss_of(model(batch(rank, step))).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*(list(model.parameters()) for model in models))
    assert not torch.equal(*rank.gather(module.layers[0].weight))


EDITS = {
    "mul_": lambda grad: grad.mul_(0.25),
    "div_": lambda grad: grad.div_(4),
    "through .data": lambda grad: grad.data.div_(4),
    "by a tensor": lambda grad: grad.mul_(torch.tensor(0.25)),
    "foreach": lambda grad: torch._foreach_div_([grad], 4),
}


@on_ranks(2, 3)
@pytest.mark.parametrize("edit", EDITS)
def test_a_sharded_grad_is_scaled_between_backwards(rank, edit):
    model, weight = zeros(rank)
    optimizer = fused(model.parameters(), shard=True)
    for total in (3, 3.75):
        (weight * 12).sum().backward()
        EDITS[edit](weight.grad)
        assert (owned(weight, weight.main_grad) == total).all()
    optimizer.step()
    assert float(optimizer.grad_norm) == pytest.approx(3.75 * 300**0.5)


@on_ranks(2)
def test_what_is_added_to_a_sharded_grad_is_averaged(rank):
    model, weight = zeros(rank)
    optimizer = BUILDERS["sharded"](model.parameters())
    (weight * (1 + 2 * rank.index)).sum().backward()
    add_to_grad(weight, 8 * rank.index)
    optimizer.step()
    assert (weight == -6).all()
