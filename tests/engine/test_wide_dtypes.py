"""float64 and complex parameters, whose gradients are summed in their own dtype."""

import copy

import pytest
import torch
from support.oracle import WIDTH, wrap
from support.ranks import Rank, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

import gradbuf

DTYPES = (torch.float64, torch.complex64, torch.float32, torch.complex128, torch.float64)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=dtype) for dtype in DTYPES)

    def branch(self, index, x):
        layer = self.layers[index]
        return layer(x.to(layer.weight.dtype)).abs().square().sum().double()

    def forward(self, x, route, reentrant=False):
        if reentrant:
            return sum(checkpoint(self.branch, i, x, use_reentrant=True) for i in route)
        return sum(self.branch(i, x) for i in route)


def every_layer(rank, model, step):
    model(rank.randn(4, WIDTH, seed=step), range(5)).backward()


def other_layers_on_each_rank(rank, model, step):
    model(rank.randn(4, WIDTH, seed=step), [(rank.index + step) % 5, (step + 3) % 5]).backward()


def microbatches(rank, model, step):
    with model.no_sync():
        every_layer(rank, model, step + 10)
        every_layer(rank, model, step + 20)
    other_layers_on_each_rank(rank, model, step)


def two_syncs(rank, model, step):
    every_layer(rank, model, step + 10)
    other_layers_on_each_rank(rank, model, step)


def late_gradients(rank, model, step):
    x = rank.randn(4, WIDTH, seed=step).requires_grad_()
    model(x, [*range(5)] * (1 + step * rank.index), reentrant=True).backward()


def conjugate_gradient(rank, model, step):
    every_layer(rank, model, step)
    weight = model.module.layers[3].weight
    (weight.conj() * rank.randn(WIDTH, WIDTH, dtype=weight.dtype) * 1j).sum().imag.backward()


class Local(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module, self.forward, self.no_sync = module, module.forward, torch.enable_grad


def assert_trains_like_autograd(rank, model, program, set_to_none=True, steps=3):
    plain = Local(copy.deepcopy(model.module))
    for step in range(steps):
        program(rank, model, step)
        for index in range(rank.world):
            program(Rank(index, rank.world, rank.device), plain, step)
        for (name, param), twin in zip(model.named_parameters(), plain.parameters(), strict=True):
            if twin.grad is None:
                assert param.grad is None, name
                continue
            assert param.grad.dtype == param.main_grad.dtype == param.dtype, name
            assert param.grad.data_ptr() == param.main_grad.data_ptr(), name
            # The same few terms in another order.
            limit = 16 * torch.finfo(param.dtype).eps * twin.grad.abs().max()
            assert (param.grad - twin.grad / rank.world).abs().max() <= limit, name
        model.zero_grad(set_to_none)
        plain.zero_grad(set_to_none)


@on_ranks(3)
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "program",
    [
        every_layer,
        other_layers_on_each_rank,
        microbatches,
        two_syncs,
        late_gradients,
        conjugate_gradient,
    ],
)
def test_gradients_keep_their_precision(rank, program, set_to_none):
    model = wrap(Mixed().to(rank.device), fp32_grads=True)
    assert_trains_like_autograd(rank, model, program, set_to_none)
    report = model.report()
    assert sum(bucket.nbytes for bucket in report.buckets) == report.buffer_bytes
    assert report.buffer_bytes >= sum(param.nbytes for param in model.parameters())
    assert report.cast_bytes == 0


@on_ranks(2)
def test_a_comm_hook_gets_real_numbers(rank):
    def hook(group, bucket):
        for param, grad in zip(bucket.parameters(), bucket.gradients(), strict=True):
            reals = torch.view_as_real(param.main_grad) if param.is_complex() else param.main_grad
            assert grad.shape == reals.shape and grad.dtype == reals.dtype
            assert grad.data_ptr() == reals.data_ptr()
        return allreduce_hook(group, bucket)

    model = wrap(Mixed().to(rank.device))
    model.register_comm_hook(None, hook)
    assert_trains_like_autograd(rank, model, microbatches)


@on_ranks(2)
def test_a_narrow_wire_leaves_float64_alone(rank):
    module = Mixed().to(rank.device)
    module.layers[1:3].requires_grad_(False)
    assert_trains_like_autograd(rank, wrap(module, wire_dtype=torch.bfloat16), every_layer)


@on_ranks(2)
def test_unfreezing_releasing_and_unwrapping(rank):
    module = Mixed().to(rank.device)
    module.layers[:2].requires_grad_(False)
    model = wrap(module)
    module.requires_grad_()
    assert_trains_like_autograd(rank, model, microbatches, steps=1)
    model.release_grad_buffer()
    assert_trains_like_autograd(rank, model, microbatches, steps=1)
    every_layer(rank, model, 0)
    model.zero_grad_buffer()
    assert not any(param.main_grad.any() for param in module.parameters())
    every_layer(rank, model, 0)
    grads = [param.grad.clone() for param in module.parameters()]
    del model
    assert all(map(torch.equal, grads, (param.grad for param in module.parameters())))


@on_ranks(2)
def test_an_assigned_gradient_is_added_to(rank):
    model = wrap(Mixed().to(rank.device))
    unused = model.module.layers[3].weight
    unused.grad = torch.full_like(unused, 1 + 2**-40 + 2j * rank.index).conj()
    model(rank.randn(4, WIDTH), [0]).backward()
    assert (unused.grad == 1 + 2**-40 - 1j).all()


@on_ranks(2)
def test_what_needs_fp32_is_refused_by_name(rank):
    module = Mixed().to(rank.device)
    with pytest.raises(ValueError, match=r"'layers\.0\.weight' is torch\.float64, and shard_grads"):
        wrap(module, shard_grads=True)
    model = wrap(module)
    with pytest.raises(ValueError, match=r"float64, and a model with a sharded optimizer"):
        gradbuf.optim.AdamW(module.layers[2].parameters(), shard=True)
    with pytest.raises(ValueError, match=r"'layers\.1\.weight' is torch\.complex64, and gradbuf's"):
        gradbuf.optim.AdamW(module.layers[1].parameters())
    assert_trains_like_autograd(rank, model, every_layer, steps=1)


@on_ranks(2)
@pytest.mark.parametrize("shard", [False, True])
def test_freezing_after_wrapping_does_not_get_past_a_refusal(rank, shard):
    module = Mixed().to(rank.device)
    model = wrap(module)
    module.requires_grad_(False).layers[2].requires_grad_()
    model.release_grad_buffer()
    with pytest.raises(ValueError, match=r"is torch\.(float64|complex128), and "):
        gradbuf.optim.AdamW(module.layers[2 : 3 if shard else 4].parameters(), shard=shard)
    module.requires_grad_()
    assert_trains_like_autograd(rank, model, every_layer, steps=1)


@on_ranks(2)
@pytest.mark.parametrize("shard_grads", [False, True])
def test_a_real_slot_refuses_a_parameter_that_has_become_complex(rank, shard_grads):
    model = wrap(nn.Linear(WIDTH, WIDTH, bias=False).to(rank.device), shard_grads=shard_grads)
    model.module.weight.data = model.module.weight.data * 1j
    with pytest.raises(RuntimeError, match=r"'weight' has become complex"):
        model(rank.randn(WIDTH) * 1j).abs().sum().backward()


class Squared(Mixed):
    def branch(self, index, x):
        layer = self.layers[index]
        output = layer(x.to(layer.weight.dtype))
        return (output * output).sum().real.double()


@on_ranks(2)
def test_gradients_can_be_differentiated(rank):
    def second_order(model):
        grads = [param.grad for param in model.parameters()]
        model.zero_grad()
        sum((grad * (1 + 2j)).real.sum() for grad in grads).backward()
        return [grad.detach() for grad in grads], [param.grad for param in model.parameters()]

    model = wrap(Squared().to(rank.device))
    plain = copy.deepcopy(model.module)
    model(rank.randn(4, WIDTH), range(5)).backward(create_graph=True)
    inputs = [Rank(index, rank.world, rank.device).randn(4, WIDTH) for index in range(rank.world)]
    (plain(torch.cat(inputs), range(5)) / rank.world).backward(create_graph=True)
    torch.testing.assert_close(second_order(model), second_order(plain))
