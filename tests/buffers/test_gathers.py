"""overlap_gather=True: nobody reads half-gathered weights unknowingly."""

import copy
import functools
import io
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.oracle import (
    WIDTH,
    Stack,
    batch,
    loss_of,
    wrap,
)
from support.ranks import on_ranks
from support.stepping import BUILDERS, assert_identical, both_optimizers, fused
from torch import nn

from gradbuf._comm import weight_guards


def after_overlapped_step(rank, module, kind="fused", prepare=lambda model: None):
    """Returns a model whose weights are noise until they are awaited, and a twin that is done."""
    models = []
    for overlap, inner in ((False, copy.deepcopy(module)), (True, module)):
        model = wrap(inner.to(rank.device), "late")
        optimizer = BUILDERS[kind](model.parameters(), shard=True, overlap_gather=overlap)
        model.kept = prepare(model)
        sum(param.square().sum() for param in model.parameters()).backward()
        optimizer.step()
        optimizer.zero_grad()
        models.append(model)
    return models[::-1]


def in_flight(module):
    """Whether no reader has waited for each weight yet."""
    found = (weight_guards.gather_of.get(id(param)) for param in module.parameters())
    return [gather is not None and not gather.waited for gather in found]


def saved_and_loaded(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


WEIGHT_READERS = {
    "forward": lambda model, x: model(x),
    "the bare module": lambda model, x: model.module(x),
    "a layer's forward method": lambda model, x: model.layers[3].forward(x),
    "state_dict": lambda model, x: model.state_dict(),
    ".data": lambda model, x: model.layers[4].weight.data,
    "a list of weights": lambda model, x: torch._foreach_mul(list(model.parameters()), 2),
    "a keyword": lambda model, x: torch.add(x, other=model.layers[5].bias),
    "tolist": lambda model, x: model.layers[2].bias.tolist(),
    "deepcopy": lambda model, x: copy.deepcopy(model).module(x),
    "pickle": lambda model, x: saved_and_loaded(model.module)(x),
    "the compiled wrapper": lambda model, x: torch.compile(model, backend="eager")(x),
    "compiled behind our back": lambda model, x: torch.compile(model.module, backend="eager")(x),
}


@on_ranks(2)
@pytest.mark.parametrize("reader", WEIGHT_READERS)
def test_every_reader_waits_for_the_gather(rank, reader):
    model, done = after_overlapped_step(rank, Stack())
    assert any(in_flight(model))
    results = [WEIGHT_READERS[reader](one, batch(rank)) for one in (model, done)]
    assert_identical(*results)
    assert_identical(model.state_dict(), done.state_dict())
    if rank.device.type != "cpu":
        # There a guard ends at the first read after the host has seen its gather finish.
        model.state_dict()
    assert all(type(param) is nn.Parameter for param in model.parameters())


@on_ranks(2)
@both_optimizers
def test_forward_waits_bucket_by_bucket(rank, kind):
    model, _ = after_overlapped_step(rank, Stack(), kind)
    model(batch(rank), [0, 1])
    assert in_flight(model) == [False] * 4 + [True] * 8


@on_ranks(2)
def test_an_alias_from_before_the_step_is_whole_when_it_returns(rank):
    model, done = after_overlapped_step(rank, Stack(), prepare=lambda m: m.layers[2].state_dict())
    assert in_flight(model) == [True] * 4 + [False] * 2 + [True] * 6
    assert_identical(model.kept, done.kept)


class Opaque(nn.Linear):
    """Reads its weights as a C++ extension does, unseen by __torch_function__."""

    def forward(self, x):
        with torch._C.DisableTorchFunctionSubclass():
            return super().forward(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.inner(x).tanh()


def compiled_in_place(block):
    block.compile(backend="eager", fullgraph=True)
    return block


BLOCKS = {
    "extension": lambda block: Opaque(WIDTH, WIDTH),
    "torch.compile": lambda block: torch.compile(block, backend="eager", fullgraph=True),
    "Module.compile": compiled_in_place,
}
# torch 2.16 no longer has it.
if hasattr(torch.jit, "script"):
    BLOCKS["script"] = torch.jit.script


@on_ranks(2)
@pytest.mark.parametrize("style", BLOCKS)
# TorchScript changes a class's graph once it has run a few times, and with it the rounding.
@torch.jit.optimized_execution(False)
def test_blocks_that_python_cannot_see_into(rank, style):
    results = []
    for overlap in (False, True):
        torch.manual_seed(0)
        blocks = [BLOCKS[style](Block()) for _ in range(3)]
        model = wrap(nn.Sequential(*blocks).to(rank.device), "late")
        optimizer = fused(model.parameters(), shard=True, overlap_gather=overlap)
        for step in range(3):
            # Guards that the compiler saw would make it compile again.
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                loss_of(model(batch(rank, step))).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert any(in_flight(model)) == (overlap and style != "script")
        results.append(copy.deepcopy(model.module)(batch(rank)))
    assert_identical(*results)


@on_ranks(2)
def test_the_guards_follow_a_model_that_changes_between_steps(rank):
    results = []
    for overlap in (False, True):
        torch.manual_seed(0)
        module = nn.Sequential(Block(), Block()).to(rank.device)
        model = wrap(module, "late")
        optimizer = fused(model.parameters(), shard=True, overlap_gather=overlap)
        for step in range(4):
            loss_of(model(batch(rank, step))).backward()
            # torch calls no registration hook for any of these.
            if step == 1:
                reader = Opaque(WIDTH, WIDTH)
                reader._parameters.update(module[1].inner._parameters)
                module.insert(0, reader)
            if step == 2:
                compiled_in_place(module[1])
            optimizer.step()
            optimizer.zero_grad()
        results.append(model(batch(rank)))
    assert_identical(*results)


@on_ranks(2)
def test_a_finished_gather_leaves_no_guard_on_modules_that_were_not_called(rank):
    model = wrap(Stack().to(rank.device), bucket_cap_mb=1)
    optimizer = fused(model.parameters(), shard=True, overlap_gather=True)
    loss_of(model(batch(rank))).backward()
    optimizer.step()
    assert all(layer._compiled_call_impl for layer in model.layers)
    # On a GPU, the second read finds that the gather is over.
    for _ in range(2):
        model.layers[0].bias.sum().item()
    assert not any(layer._compiled_call_impl for layer in model.layers)


@on_ranks(2)
def test_grad_is_read_and_written_without_a_wait(rank):
    model, _ = after_overlapped_step(rank, Stack())
    weight = model.layers[0].weight
    weight.grad = grad = torch.ones(WIDTH, WIDTH, device=rank.device)
    assert weight.grad is grad
    del weight.grad
    assert weight.grad is None and all(in_flight(model))


@on_ranks(2)
def test_deleting_the_wrapper_leaves_an_ordinary_model(rank):
    model, done = after_overlapped_step(rank, Stack())
    module = model.module
    del model
    assert not any(in_flight(module))
    assert_identical(module.state_dict(), done.module.state_dict())
    weight = module.layers[0].weight
    assert weight.untyped_storage().nbytes() == weight.nbytes
    loss_of(module(batch(rank))).backward()
    assert type(weight.grad) is torch.Tensor


@pytest.mark.cpu_only
@on_ranks(2)
def test_a_reader_that_no_guard_sees_finds_nan_and_not_old_weights(rank):
    module = nn.ParameterDict({"unused": torch.ones(64), "weight": torch.ones(64, 64)})
    module["also_unused"] = torch.ones(64)
    model = wrap(module, bucket_cap_mb=1)
    optimizer = fused(model.parameters(), shard=True, overlap_gather=True)
    model.weight.sum().backward()
    with mock.patch.object(optimizer, "_gather") as withheld:
        optimizer.step()
    gather = functools.partial(optimizer._gather, *withheld.call_args.args)
    # Rank 0 reads while rank 1 has yet to send its half.
    if rank.index == 0:
        gather()
        with torch._C.DisableTorchFunctionSubclass():
            assert model.weight[33:].isnan().all()
            # A graph that saved these may still read them, since their versions have not changed.
            assert (model.unused == 1).all() and (model.also_unused == 1).all()
    dist.barrier()
    if rank.index == 1:
        gather()
    assert model.weight.isfinite().all()


@pytest.mark.cpu_only
@on_ranks(2)
def test_a_fork_and_a_second_wait_find_the_weights_whole(rank):
    model, done = after_overlapped_step(rank, Stack())
    (gather, *_) = model._engine_group.dense.weights._gathers.unfinished()
    # As if Ctrl-C had come just after this wait.
    model._engine_group.dense.comm.sequencer.wait(gather.transfer())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if (child := os.fork()) == 0:
            os._exit(any(in_flight(model)))
    assert os.waitpid(child, 0)[1] == 0
    assert_identical(model.state_dict(), done.state_dict())


class ListsNoParameters(nn.Linear):
    """It also reads its weights as an extension does."""

    def parameters(self):
        return iter([])

    def forward(self, x):
        with torch._C.DisableTorchFunctionSubclass():
            return super().forward(x)


@on_ranks(2)
def test_a_module_that_overrides_parameters_is_guarded(rank):
    outputs = []
    for overlap in (False, True):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(ListsNoParameters(WIDTH, WIDTH)).to(rank.device), "late")
        optimizer = fused(model.parameters(), shard=True, overlap_gather=overlap)
        for step in range(2):
            loss_of(model(batch(rank, step))).backward()
            optimizer.step()
            optimizer.zero_grad()
        outputs.append(model(batch(rank)))
    assert torch.equal(*outputs)
