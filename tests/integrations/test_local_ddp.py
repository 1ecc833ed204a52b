"""LocalDDP under the calls of Megatron-LM 23.06, which has no package to test against."""

import copy
import itertools
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.fused import FusedStack
from support.main_grad_only import MainGradTwins
from support.oracle import Stack, batch, group_of, kernel_of, loss_of
from support.ranks import on_ranks

from gradbuf.integrations.megatron import LocalDDP

ROUTES = {
    "two decoders": lambda rank, step: [0, 1, *([2, 3], [4, 5])[(step + rank) % 2]],
    "a never-used layer": lambda rank, step: [0, 1, 3, 4, 5],
}
OPTIONS = list(itertools.product([False, True], repeat=2))


def local(module, *options, setup="plain"):
    with kernel_of(setup):
        return LocalDDP(module, *options, process_group=group_of(setup))


def take_gradients_as_its_optimizer_does(model, clears):
    for param in model.parameters():
        # Unscaling and clipping change them in place.
        param.main_grad.float().mul_(torch.nan)
        param.grad = param.main_grad if param.dtype == torch.float32 else None
        if clears:
            param.main_grad = None


def train(twins, backward, contiguous, steps=4):
    """`contiguous` is what the loop and the optimizer were told."""
    model = twins.wrapped
    for step in range(steps):
        if contiguous:
            model.zero_grad_buffer()
        for param in model.parameters():
            param.grad = None
        twins.plain.totals.clear()
        for microbatch in range(2):
            twins.run(lambda m, step=step, microbatch=microbatch: backward(m, step, microbatch))
        model.allreduce_gradients()
        twins.check()
        twins.update()
        take_gradients_as_its_optimizer_does(model, clears=not contiguous)


def along(rank, route, **options):
    def backward(model, step, microbatch):
        x = batch(rank, 2 * step + microbatch)
        loss_of(model(x, route(rank.index, step), **options)).backward()

    return backward


@on_ranks(2)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("in_fp32", "contiguous"), OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_parameter_has_its_gradient_under_all_options(
    rank, route, in_fp32, contiguous, dtype
):
    twins = MainGradTwins(rank, Stack(dtype=dtype), wrapper=lambda m: local(m, in_fp32, contiguous))
    train(twins, along(rank, ROUTES[route]), contiguous)
    assert twins.wrapped.report().syncs == 4


@on_ranks(3)
@pytest.mark.parametrize("setup", ["triton", "late"])
@pytest.mark.parametrize("contiguous", [False, True])
def test_odd_sizes_with_fused_and_recomputed_layers(rank, setup, contiguous):
    module = FusedStack()
    module.gradient_accumulation_fusion = True
    module.layers[5].odd = torch.nn.Parameter(torch.ones(3))
    twins = MainGradTwins(rank, module, wrapper=lambda m: local(m, True, contiguous, setup=setup))
    train(twins, along(rank, ROUTES["two decoders"], reentrant=True), contiguous, steps=2)


@on_ranks(2)
@pytest.mark.parametrize("contiguous", [False, True])
def test_a_loop_that_was_told_the_other_option(rank, contiguous):
    twins = MainGradTwins(rank, Stack(), wrapper=lambda m: local(m, False, contiguous))
    train(twins, along(rank, ROUTES["two decoders"]), not contiguous)


@on_ranks(2)
@pytest.mark.parametrize("contiguous", [False, True])
def test_ranks_that_bypass_the_wrapper_or_run_no_backward(rank, contiguous):
    def backward(model, step, microbatch):
        if (step + rank.index) % 3:
            loss_of(model.module(batch(rank, step), [step])).backward()

    twins = MainGradTwins(rank, Stack(), wrapper=lambda m: local(m, True, contiguous))
    train(twins, backward, contiguous)


@on_ranks(2)
@pytest.mark.parametrize("contiguous", [False, True])
def test_an_edit_before_the_reduction_counts(rank, contiguous):
    model = local(Stack().to(rank.device), True, contiguous)
    loss_of(model(batch(rank))).backward()
    # As the sum of sequence-parallel layer norms does.
    model.module.layers[0].bias.main_grad.data.fill_(rank.index)
    model.allreduce_gradients()
    assert (model.module.layers[0].bias.main_grad == 0.5).all()


@on_ranks(3)
def test_the_sharded_optimizers_use_of_the_buffer(rank):
    twins = MainGradTwins(rank, Stack(5, torch.bfloat16), wrapper=local)
    model = twins.wrapped
    ((key, buffer),) = model._grad_buffers.items()
    spans = model._grad_buffer_param_index_map[key]
    assert list(map(id, spans)) == list(map(id, model.parameters()))
    ends = [0, *itertools.accumulate(param.numel() for param in list(spans)[::-1])]
    assert list(spans.values())[::-1] == list(itertools.pairwise(ends))
    assert (buffer.numel, buffer.numel_padded) == (ends[-1], -(-ends[-1] // 3) * 3)
    weights = torch.empty(0, dtype=torch.bfloat16, device=rank.device)
    weights.set_(buffer.data.untyped_storage(), 0, (buffer.numel_padded,))
    assert weights.data_ptr() == buffer.data.data_ptr()

    for step in range(3):
        model.zero_grad_buffer()
        twins.plain.totals.clear()
        twins.run(lambda m, step=step: loss_of(m(batch(rank, step), [0, 1 + step])).backward())
        buffer.data /= rank.world
        dist.all_reduce(buffer.data)
        twins.check()
        for param, (start, _) in spans.items():
            assert buffer.get(param.shape, start).data_ptr() == param.main_grad.data_ptr()
        # It gathers the new weights into the gradients' memory.
        weights.fill_(torch.nan)


@on_ranks(2)
def test_weights_are_broadcast_on_request_and_saved_under_their_own_names(rank):
    torch.manual_seed(rank.index)
    module = Stack().to(rank.device)
    before = copy.deepcopy(module.state_dict())
    model = local(module)
    assert all(map(torch.equal, before.values(), model.state_dict().values()))
    model.broadcast_params()
    rank.assert_same_everywhere(model.parameters())
    assert list(model.state_dict_for_save_checkpoint()) == list(model.state_dict()) == list(before)
    model.load_state_dict(before)
    assert all(map(torch.equal, before.values(), module.state_dict().values()))
    module.state_dict_for_save_checkpoint = lambda prefix, keep_vars: {prefix: keep_vars}
    assert model.state_dict_for_save_checkpoint("a", True) == {"a": True}
    with pytest.raises(TypeError, match=r"Copy its \.module"):
        copy.deepcopy(model)


@on_ranks(2)
def test_the_group_is_megatrons_and_never_a_guess(rank):
    module = Stack().to(rank.device)
    with pytest.raises(RuntimeError, match="cannot find Megatron's data-parallel group"):
        LocalDDP(module, True, True)
    alone = [dist.new_group([index]) for index in range(2)][rank.index]
    state = types.SimpleNamespace(
        model_parallel_is_initialized=lambda: True, get_data_parallel_group=lambda: alone
    )
    with mock.patch.dict(sys.modules, {"megatron.mpu": state}):
        assert LocalDDP(module, True, True).report().world_size == 1


@on_ranks(2)
def test_a_stage_without_parameters_and_a_model_with_experts(rank):
    empty = local(torch.nn.Tanh())
    empty.zero_grad_buffer()
    x = batch(rank)
    empty(x).sum().backward()
    empty.allreduce_gradients()
    assert x.grad.all() and empty._grad_buffers == {}
    module = Stack().to(rank.device)
    module.layers[1].bias.allreduce = False
    with pytest.raises(ValueError, match=r"'layers\.1\.bias' has allreduce=False"):
        local(module)


@pytest.mark.cpu_only
@on_ranks(2)
def test_the_example_learns(rank):
    from examples import with_local_ddp

    losses = with_local_ddp.main()
    assert max(losses[-2:]) < min(losses[:2]) / 100
