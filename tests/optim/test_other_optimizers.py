"""Other packages' optimizers, bare and inside MixedPrecisionOptimizer."""

import contextlib
import copy
import functools
import importlib
import io
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.oracle import wrap
from support.ranks import on_ranks
from support.stepping import assert_identical, masters_of, sharded_or_not
from torch import nn

from gradbuf import load_checkpoint, save_checkpoint
from gradbuf._checkpoint import contents
from gradbuf.optim import MixedPrecisionOptimizer

BF16, FP32 = torch.bfloat16, torch.float32
both_dtypes = pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "fp32"])


def named(path, **options):
    module, _, name = path.rpartition(".")
    return functools.partial(getattr(importlib.import_module(module), name), lr=2**-4, **options)


def model_of(rank, dtype, seed=0):
    """The first two are large enough to be quantized. With two ranks, some slices are empty."""
    torch.manual_seed(seed)
    kernel = torch.randn(16, 16, 4, 4).contiguous(memory_format=torch.channels_last)
    module = nn.ParameterList([torch.randn(96, 64), kernel, torch.randn(256), torch.randn(3)])
    return wrap(module.to(rank.device, dtype))


def build(rank, make, dtype, way, seed=0):
    model = model_of(rank, dtype, seed)
    optimizer = make(model.parameters())
    if way != "bare":
        optimizer = MixedPrecisionOptimizer(
            optimizer, shard=way != "whole", elementwise=way != "by tensor"
        )
    return model, optimizer


def gradient(param, step):
    """The same on all ranks and exact in bf16, so its mean is too."""
    generator = torch.Generator().manual_seed(step)
    values = torch.randint(-64, 64, param.shape, generator=generator) / 64
    return torch.empty_like(param).copy_(values)


def train(model, optimizer, steps):
    params = list(model.parameters())
    for step in steps:
        torch.autograd.backward(params, [gradient(param, step) for param in params])
        optimizer.step()
        optimizer.zero_grad()


class Plain(nn.ParameterList):
    """An fp32 copy that gradbuf never sees."""

    def __init__(self, model):
        super().__init__([param.detach().to(FP32, copy=True) for param in model.parameters()])


def assert_follows(model, optimizer, plain):
    for param, master, wanted in zip(model.parameters(), masters_of(optimizer), plain, strict=True):
        torch.testing.assert_close(master, wanted.detach(), rtol=0, atol=0)
        assert torch.equal(param, master.to(param.dtype))


@on_ranks(2)
@pytest.mark.parametrize("way", ["whole", "sharded", "by tensor"])
@both_dtypes
@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree"])
def test_schedule_free_evaluates_saves_and_resumes(rank, name, dtype, way, tmp_path):
    make, shard = named(f"schedulefree.{name}"), way != "whole"
    model, optimizer = build(rank, make, dtype, way)
    plain = Plain(model)
    reference = make(plain.parameters())
    for pair in ((model, optimizer), (plain, reference)):
        pair[1].train()
        train(*pair, range(3))
        while_training = copy.deepcopy(pair[0].state_dict())
        with torch.inference_mode():
            pair[1].eval()
        assert not any(map(torch.equal, pair[0].parameters(), list(while_training.values())[:3]))
    assert_follows(model, optimizer, plain)
    save_checkpoint(tmp_path, model, optimizer)
    # The other way round, and through the inner optimizer.
    model = model_of(rank, dtype, seed=1)
    inner = make(model.parameters())
    optimizer = MixedPrecisionOptimizer(inner, shard=not shard, elementwise=True)
    load_checkpoint(tmp_path, model, optimizer)
    inner.train(), reference.train()
    assert_follows(model, optimizer, plain)
    train(model, optimizer, range(3, 5)), train(plain, reference, range(3, 5))
    inner.eval(), reference.eval()
    assert_follows(model, optimizer, plain)


class Averaging(torch.optim.SGD):
    """Has each usual way of putting other values into the weights."""

    def _each(self):
        return [(p, self.state[p]) for group in self.param_groups for p in group["params"]]

    def step(self):
        for param, state in self._each():
            state.setdefault("average", param.detach().clone()).add_(param.detach()).div_(2)
            param.data = param.data - param.grad / 16

    def through_data(self):
        for param, state in self._each():
            param.data.copy_(state["average"])

    def swap(self):
        for param, state in self._each():
            param.data, state["average"] = state["average"], param.data

    def _back_up(self):
        self.backup = {param: param.data for param, _ in self._each()}
        for param, state in self._each():
            param.data = state["average"]

    def _restore(self):
        for param, values in self.backup.items():
            param.data = values

    def halve(self, param):
        param.data.lerp_(self.state[param]["average"], 0.5)

    def forget(self):
        self.state.clear()

    @torch.no_grad()
    def climb(self, *, height):
        torch._foreach_add_(
            [p for p, _ in self._each()], [p.grad * height for p, _ in self._each()]
        )
        self.zero_grad()

    @contextlib.contextmanager
    def averaged(self):
        self.swap()
        yield "inside"
        self.swap()

    def count(self):
        return sum("average" in state for _, state in self._each())


@on_ranks(2)
@both_dtypes
@pytest.mark.parametrize("way", ["whole", "sharded", "overlapped"])
def test_any_method_of_an_inner_optimizer_acts_as_on_plain_weights(rank, dtype, way):
    model = model_of(rank, dtype)
    plain = Plain(model)
    inner, reference = Averaging(model.parameters()), Averaging(plain.parameters())
    options = {"shard": way != "whole", "overlap_gather": way == "overlapped"}
    optimizer = MixedPrecisionOptimizer(inner, elementwise=True, **options)
    for step, names in enumerate([["swap"], ["_back_up", "_restore"], ["through_data", "forget"]]):
        train(model, optimizer, [step]), train(plain, reference, [step])
        for name in names:
            getattr(inner, name)(), getattr(reference, name)()
            assert_follows(model, optimizer, plain)
    assert optimizer.count() == 0
    train(model, optimizer, [3]), train(plain, reference, [3])
    # It writes no weight, so one rank may call it alone.
    assert rank.index or optimizer.count() == 4
    optimizer.halve(next(model.parameters())), reference.halve(plain[0])
    for module in (model, plain):
        *_, last = params = list(module.parameters())
        torch.autograd.backward(params, [gradient(param, 9) for param in params])
        last.detach().fill_(2)
    optimizer.climb(height=0.5), reference.climb(height=0.5)
    assert all(param.grad is None for param in model.parameters())
    with optimizer.averaged() as value, reference.averaged():
        assert value == "inside"
        assert_follows(model, optimizer, plain)
    assert_follows(model, optimizer, plain)


@on_ranks(2)
def test_methods_of_several_optimizers_and_of_a_copy(rank):
    model = model_of(rank, BF16)
    first, second, *rest = model.parameters()
    inners = [Averaging([first]), torch.optim.SGD([second]), Averaging(rest)]
    optimizer = MixedPrecisionOptimizer(inners)
    train(model, optimizer, range(2))
    assert optimizer.count() == [1, 2]
    assert not hasattr(optimizer, "eval")
    twin, other = copy.deepcopy((model, optimizer))
    other.swap()
    assert not torch.equal(next(twin.parameters()), first)
    optimizer.swap()
    assert_identical(twin.state_dict(), model.state_dict())


def through_a_file(state):
    stream = io.BytesIO()
    torch.save(state, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


QUANTIZED = [
    "torchao.optim.AdamW8bit",
    "torchao.optim.AdamW4bit",
    "torchao.optim.AdamWFp8",
    "bitsandbytes.optim.AdamW8bit",
    "bitsandbytes.optim.Lion8bit",
]


@pytest.mark.cpu_only
@on_ranks(2)
@pytest.mark.parametrize("path", QUANTIZED)
def test_quantized_state_resumes_bit_for_bit(rank, path, tmp_path):
    make = named(path)
    # torchao would compile a kernel for each shape.
    with torch.compiler.set_stance("force_eager"):
        for way in ("bare", "whole", "sharded"):
            model, optimizer = build(rank, make, BF16, way)
            plain = Plain(model)
            train(model, optimizer, range(2))
            save_checkpoint(tmp_path, model, optimizer)
            runs = [build(rank, make, BF16, way, seed=1)]
            load_checkpoint(tmp_path, *runs[0])
            if way != "bare":
                dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path / way)
                runs.append(build(rank, make, BF16, way, seed=1))
                dcp.load(
                    {"model": runs[1][0], "optimizer": runs[1][1]}, checkpoint_id=tmp_path / way
                )
            for get in () if way == "bare" else (optimizer.state_dict, optimizer.full_state_dict):
                for carry in (through_a_file, dict):
                    runs.append(build(rank, make, BF16, way, seed=1))
                    runs[-1][0].load_state_dict(model.state_dict())
                    runs[-1][1].load_state_dict(carry(get()))
            for run in ((model, optimizer), *runs):
                train(*run, range(2, 4))
                assert_identical(run[0].state_dict(), model.state_dict())
            if way != "bare":
                train(plain, make(plain.parameters()), range(4))
                assert_follows(model, optimizer, plain)


@pytest.mark.cpu_only
@on_ranks(2)
@pytest.mark.parametrize("path", ["torchao.optim.AdamW8bit", "bitsandbytes.optim.AdamW8bit"])
def test_quantized_state_moves_between_bare_and_wrapped(rank, path, tmp_path):
    with torch.compiler.set_stance("force_eager"):
        straight = build(rank, named(path), FP32, "bare")
        train(*straight, range(4))
        for step, way in enumerate(["bare", "whole", "sharded", "bare"]):
            run = build(rank, named(path), FP32, way, seed=step)
            if step:
                load_checkpoint(tmp_path, *run)
            train(*run, [step])
            save_checkpoint(tmp_path, *run)
    assert_identical(run[0].state_dict(), straight[0].state_dict())


@pytest.mark.cpu_only
@on_ranks(2)
def test_a_quantized_tensor_that_was_saved_as_an_ordinary_one_keeps_its_class(rank, tmp_path):
    make = named("torchao.optim.AdamW8bit")
    first, second = build(rank, make, FP32, "bare"), build(rank, make, FP32, "bare", seed=1)
    with torch.compiler.set_stance("force_eager"):
        train(*first, [0])
        with mock.patch.object(contents._state, "is_opaque", return_value=False):
            save_checkpoint(tmp_path, *first)
        load_checkpoint(tmp_path, *second)
        train(*first, [1]), train(*second, [1])
    assert_identical(second[0].state_dict(), first[0].state_dict())


@pytest.mark.cpu_only
@on_ranks(2)
@pytest.mark.parametrize("way", ["bare", "whole", "sharded"])
@pytest.mark.parametrize("path", ["bitsandbytes.optim.AdamW", "schedulefree.AdamWScheduleFree"])
def test_unquantized_state_resumes_bit_for_bit(rank, path, way, tmp_path):
    def make(params):
        optimizer = named(path)(params)
        getattr(optimizer, "train", list)()
        return optimizer

    dtype = FP32 if way == "bare" else BF16
    first, second = build(rank, make, dtype, way), build(rank, make, dtype, way, seed=1)
    plain = Plain(first[0])
    train(*first, range(2))
    save_checkpoint(tmp_path, *first)
    load_checkpoint(tmp_path, *second)
    train(*second, [2]), train(plain, make(plain.parameters()), range(3))
    assert_identical(list(second[0].parameters()), [param.to(dtype) for param in plain])


@pytest.mark.cpu_only
@on_ranks(2)
def test_bitsandbytes_overrides_follow_their_parameters(rank):
    model, optimizer = build(rank, named("bitsandbytes.optim.AdamW8bit"), BF16, "whole")
    manager = importlib.import_module("bitsandbytes.optim").GlobalOptimManager.get_instance()
    first, second, *_ = model.parameters()
    try:
        manager.register_module_override(model.module, "0", {"optim_bits": 32})
        manager.override_config(second, "optim_bits", 32)
        train(model, optimizer, [0])
    finally:
        manager.initialize()
    assert [optimizer.state[param]["state1"].dtype for param in (first, second)] == [FP32, FP32]


@pytest.mark.cpu_only
@on_ranks(2)
def test_a_step_that_needs_a_closure_is_refused_by_name(rank):
    with pytest.raises(ValueError, match="cannot run AdamWScheduleFreeClosure"):
        build(rank, named("schedulefree.AdamWScheduleFreeClosure"), BF16, "whole")


class Compact(torch.optim.Optimizer):
    """Keeps its momentum in bf16 and, with `blocks`, a number for each 256 elements."""

    def __init__(self, params, blocks=False):
        super().__init__(params, {"blocks": blocks})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            momentum = state.setdefault("momentum", torch.zeros_like(param, dtype=BF16))
            param.sub_(momentum.mul_(0.9).add_(param.grad))
            if self.param_groups[0]["blocks"]:
                peaks = param.flatten()[::256].abs()
                state["peaks"] = torch.maximum(state.get("peaks", peaks), peaks)
                param.div_(1 + state["peaks"].sum())


@on_ranks(2)
@pytest.mark.parametrize("blocks", [False, True])
def test_an_unknown_optimizers_sharded_state_resumes_or_is_refused(rank, blocks, tmp_path):
    make = functools.partial(Compact, blocks=blocks)
    first, second = build(rank, make, BF16, "sharded"), build(rank, make, BF16, "sharded", seed=1)
    train(*first, range(2))
    save_checkpoint(tmp_path, *first)
    load_checkpoint(tmp_path, *second)
    train(*first, range(2, 4)), train(*second, range(2, 4))
    assert_identical(second[0].state_dict(), first[0].state_dict())
    if blocks:
        with pytest.raises(RuntimeError, match=r"gradbuf: .*cannot be joined.*peaks"):
            first[1].full_state_dict()
        with pytest.raises(RuntimeError, match="slices cannot be cut anew"):
            load_checkpoint(tmp_path, *build(rank, make, BF16, "whole"))


@pytest.mark.cpu_only
@on_ranks(2)
@pytest.mark.parametrize("path", ["torchao.optim.AdamW8bit", "bitsandbytes.optim.AdamW8bit"])
def test_quantized_state_reaches_a_rank_that_has_joined(rank, path):
    model, optimizer = build(rank, named(path), BF16, "whole")
    with torch.compiler.set_stance("force_eager"):
        with model.join():
            train(model, optimizer, range(1 + 2 * rank.index))
        train(model, optimizer, [5])
    rank.assert_same_everywhere(masters_of(optimizer))


class WithHelpers(torch.optim.SGD):
    def trainable(self):
        return [param for group in self.param_groups for param in group["params"]]

    def halve(self):
        for param in self.trainable():
            param.grad = param.grad / 2

    def freeze(self):
        self.trainable()[0].requires_grad_(False)


@on_ranks(2)
@sharded_or_not
def test_methods_that_return_parameters_or_assign_their_attributes(rank, shard):
    model = wrap(nn.ParameterList([torch.zeros(200, dtype=BF16, device=rank.device)]))
    (weight,) = model.parameters()
    inner = WithHelpers([weight], lr=1)
    optimizer = MixedPrecisionOptimizer(inner, shard=shard, elementwise=True)
    weight.sum().backward()
    assert inner.trainable()[0] is weight
    inner.halve()
    optimizer.step()
    inner.freeze()
    assert (weight == -0.5).all() and not weight.requires_grad
