"""Loads into a model that differs from the saved one, what `extra` takes, and a load's memory."""

import collections
import copy
import itertools
import random
import warnings
from unittest import mock

import numpy
import pytest
import torch
from support.oracle import WIDTH, Stack, wrap
from support.placed_model import Net as PlacedNet
from support.placed_model import mesh_of, split, whole
from support.ranks import on_ranks
from support.resumable import Net, build, train
from support.stepping import assert_identical, fused, masters_of, snapshot
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from gradbuf import load_checkpoint, save_checkpoint
from gradbuf._checkpoint import pickles, storage

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
# A hook makes the load go through the model's own load_state_dict().
hooked_or_not = pytest.mark.parametrize("hooked", [False, True], ids=["streamed", "hooked"])


def hook(model, hooked):
    if hooked:
        model.register_load_state_dict_post_hook(lambda *_: None)


@pytest.mark.cpu_only
@on_ranks(2)
def test_generators_go_on_from_their_states(rank, tmp_path):
    model, python = wrap(Stack(1)), random.Random(rank.index)
    legacy = numpy.random.RandomState(rank.index)
    kinds = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
    modern = [numpy.random.Generator(getattr(numpy.random, kind)(rank.index)) for kind in kinds]

    def draw():
        return [python.gauss(0, 1), legacy.normal(), *(each.normal() for each in modern)]

    # Some then hold a second normal value back.
    draw()
    others = collections.OrderedDict(best=numpy.float32(0.1), none=numpy.zeros((0, 2), "i2"))
    states = [python.getstate(), legacy.get_state(), [each.bit_generator.state for each in modern]]
    save_checkpoint(tmp_path, model, extra=[*states, others])
    expected = draw()
    *states, loaded = load_checkpoint(tmp_path, model)
    python.setstate(states[0]), legacy.set_state(states[1])
    for generator, state in zip(modern, states[2], strict=True):
        generator.bit_generator.state = state
    assert draw() == expected and repr(loaded) == repr(others)
    assert states[1][1].flags.writeable


@pytest.mark.cpu_only
@on_ranks(2)
def test_what_is_refused_is_named_by_its_keys(rank, tmp_path):
    model = wrap(Stack(1))
    for bad, message in [
        (
            {"data": [1, {"order": (i for i in "ab")}]},
            r"extra\['data'\]\[1\]\['order'\].*generator",
        ),
        ({"ok": numpy.ones(2), 3: numpy.array([{}])}, r"extra\[3\] could not.*ndarray"),
        ([{range(2): 1}], r"a key of extra\[0\] could not.*range"),
    ]:
        with pytest.raises(RuntimeError, match=f"{message}.*was not saved"):
            save_checkpoint(tmp_path, model, extra=bad if rank.index else None)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "decay": lambda: 0}])
    with pytest.raises(RuntimeError, match=r"\['groups'\]\[0\]\['settings'\]\['decay'\]"):
        save_checkpoint(tmp_path, model, optimizer)


@pytest.mark.cpu_only
def test_a_stored_array_of_objects_is_not_unpickled(tmp_path):
    numpy.save(tmp_path / "objects.npy", numpy.array([{}]))

    class Stored:
        def __reduce__(self):
            return pickles.numpy_value, ((tmp_path / "objects.npy").read_bytes(), False)

    with pytest.raises(ValueError, match="allow_pickle"):
        pickles.from_bytes(pickles.to_bytes(Stored()))


def tied_stack(dtype):
    module = Stack(4, dtype)
    module.layers[1].weight = module.layers[0].weight
    return module


@on_ranks(2)
@hooked_or_not
@pytest.mark.parametrize(("saved", "wanted"), [(BF16, FP32), (FP32, BF16), (BF16, FP16)], ids=str)
def test_another_dtype_keeps_the_fp32_values(rank, saved, wanted, hooked, tmp_path):
    first = build(rank, module=lambda: tied_stack(saved))
    train(rank, *first, range(2))
    save_checkpoint(tmp_path, *first)
    model, optimizer = build(
        rank, "mixed", seed=1, bucket_cap_mb=1, module=lambda: tied_stack(wanted)
    )
    hook(model, hooked)
    load_checkpoint(tmp_path, model)
    assert_identical(list(model.parameters()), [p.to(wanted) for p in first[0].parameters()])
    load_checkpoint(tmp_path, model, optimizer)
    masters = masters_of(first[1])
    assert_identical(masters_of(optimizer), masters)
    assert_identical(list(model.parameters()), [master.to(wanted) for master in masters])
    moments = [
        {i: s["exp_avg"] for i, s in snapshot(*run)[1].items()}
        for run in (first, (model, optimizer))
    ]
    assert_identical(*moments)
    train(rank, model, optimizer, [2])
    rank.assert_same_everywhere(model.parameters())


@pytest.mark.cpu_only
@on_ranks(1)
def test_a_weight_that_float16_cannot_hold_is_refused(rank, tmp_path):
    source, target = Stack(2), Stack(2, FP16)
    source.layers[1].bias.data[0] = 1e5
    save_checkpoint(tmp_path, source)
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(RuntimeError, match=r"'layers.1.bias' .* too large.*Nothing was loaded"):
        load_checkpoint(tmp_path, target)
    assert_identical(target.state_dict(), before)


@on_ranks(2)
@hooked_or_not
def test_a_meta_model_gets_memory_and_goes_on_training(rank, hooked, tmp_path):
    first = build(rank)
    train(rank, *first, range(2))
    save_checkpoint(tmp_path, *first)
    with torch.device("meta"):
        module = Net()
    module.scalar.requires_grad_(False).mark = "kept"
    module.table = nn.Buffer(torch.ones(2, device="meta"), persistent=False)
    hook(module, hooked)
    stock = torch.optim.AdamW(module.parameters())
    failing = stock.register_load_state_dict_post_hook(lambda _: 1 / rank.index)
    with pytest.warns(RuntimeWarning, match="no values for 'table', which stay on the meta"):
        with pytest.raises(RuntimeError, match="Nothing was loaded"):
            load_checkpoint(tmp_path, module, stock)
    assert all(tensor.is_meta for tensor in module.state_dict().values())
    failing.remove()
    del module.table
    with rank.device:
        load_checkpoint(tmp_path, module, stock)
    assert_identical(module.state_dict(), first[0].module.state_dict())
    assert {tensor.device for tensor in module.state_dict().values()} == {rank.device}
    assert module.layers[1].weight is module.layers[0].weight and module.kernel in stock.state
    assert module.kernel.stride() == first[0].module.kernel.stride()
    assert (module.scalar.mark, module.scalar.requires_grad) == ("kept", False)
    second = build(rank, module=module.requires_grad_)
    load_checkpoint(tmp_path, *second)
    for run in (first, second):
        torch.manual_seed(0)
        train(rank, *run, [2])
    assert_identical(snapshot(*second), snapshot(*first))


@pytest.mark.cpu_only
@on_ranks(2)
def test_dtensors_on_the_meta_device_in_another_dtype(rank, tmp_path):
    source = PlacedNet()
    save_checkpoint(tmp_path, source)
    with torch.device("meta"):
        target = PlacedNet().bfloat16()
    target = split(target, mesh_of(tp=2))
    load_checkpoint(tmp_path, target)
    expected = [param.bfloat16() for param in source.parameters()]
    assert_identical(list(map(whole, target.parameters())), expected)


class Headed(Stack):
    def __init__(self, classes, other):
        super().__init__(4, BF16)
        self.head = nn.Sequential(nn.Linear(WIDTH, classes), nn.BatchNorm1d(classes, affine=False))
        self.register_parameter(other, nn.Parameter(torch.randn(3)))

    def forward(self, x, route=None):
        return self.head(super().forward(x, route))


@on_ranks(2)
@hooked_or_not
def test_a_new_head_is_left_out_and_named(rank, hooked, tmp_path):
    first = build(rank, module=lambda: Headed(5, "old"), broadcast_buffers=False)
    train(rank, *first, range(2))
    save_checkpoint(tmp_path, *first, extra={"epoch": 3})
    model = wrap(Headed(7, "new").to(rank.device))
    hook(model.module.layers, hooked)
    rest = [param for param in model.parameters() if param is not model.new]
    optimizer = fused([{"params": rest}, {"params": [model.new], "lr": 0.5}], shard=True)
    before = copy.deepcopy(model.module.state_dict())
    with pytest.raises(RuntimeError, match="the model has 'new'"):
        load_checkpoint(tmp_path, model, optimizer)
    # On these ranks, gradbuf's warnings are errors.
    with pytest.raises(RuntimeError, match=r"leaves out.*Nothing was loaded"):
        load_checkpoint(tmp_path, model, optimizer, strict=False)
    assert_identical(model.module.state_dict(), before)
    with pytest.warns(RuntimeWarning) as caught:
        assert load_checkpoint(tmp_path, model, optimizer, strict=False) == {"epoch": 3}
    reshaped = ["head.0.weight", "head.0.bias", "head.1.running_mean", "head.1.running_var"]
    assert [str(warning.message) for warning in caught] == [
        "gradbuf: load_checkpoint() leaves out what is only in the model: 'new'; not in the model: "
        f"'old'; of another shape: {', '.join(map(repr, reshaped))}."
    ]
    expected = first[0].module.state_dict() | {name: before[name] for name in [*reshaped, "new"]}
    del expected["old"]
    assert_identical(dict(model.module.state_dict()), dict(expected))
    saved, loaded = snapshot(*first)[1], snapshot(model, optimizer)[1]
    assert_identical(loaded, {index: saved[index + 1] for index in range(8)})
    assert optimizer.param_groups[1]["lr"] == 0.5
    train(rank, model, optimizer, [2])
    rank.assert_same_everywhere(model.parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        load_checkpoint(tmp_path, *first, strict=False)


@on_ranks(2)
def test_a_read_that_fails_late_says_what_it_has_changed(rank, tmp_path):
    model, optimizer = build(rank)
    train(rank, model, optimizer, [0])
    save_checkpoint(tmp_path, model, optimizer)
    saved = snapshot(model, optimizer)
    train(rank, model, optimizer, [1])
    before, fill = snapshot(model, optimizer), storage.Reader.fill

    def failing_at(key):
        def failing(reader, tensors):
            if rank.index and key in tensors:
                raise OSError("Stale file handle")
            fill(reader, tensors)

        return mock.patch.object(storage.Reader, "fill", failing)

    with failing_at("optimizer/layers.2.bias/exp_avg"):
        with pytest.raises(RuntimeError, match=r"Stale file handle\. Nothing was loaded"):
            load_checkpoint(tmp_path, model, optimizer)
    assert_identical(snapshot(model, optimizer), before)
    with failing_at("model/layers.2.bias"):
        with pytest.raises(RuntimeError, match=r"Stale file handle\. The model may be partly"):
            load_checkpoint(tmp_path, model, optimizer)
    load_checkpoint(tmp_path, model, optimizer)
    assert_identical(snapshot(model, optimizer), saved)


def peak_bytes(work):
    """What torch's allocator has given out at most. It does not count freeing what is older."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.cpu_only
@on_ranks(2)
@pytest.mark.parametrize("kind", ["fused", "mixed"])
def test_a_load_takes_the_ranks_share_and_a_few_tensors(rank, kind, tmp_path):
    def deep():
        layers = [nn.Linear(128, 128, bias=False, dtype=BF16) for _ in range(24)]
        return nn.Sequential(*map(checkpoint_wrapper, layers), nn.BatchNorm1d(1))

    model, optimizer = build(rank, kind, bucket_cap_mb=0.25, module=deep)
    optimizer.scale_loss(sum(param.sum() for param in model.parameters())).backward()
    optimizer.step()
    save_checkpoint(tmp_path, model, optimizer)
    share, largest = 12 * 24 * 128**2 // 2, 4 * 128**2
    assert (
        share
        <= peak_bytes(lambda: load_checkpoint(tmp_path, model, optimizer))
        < share + 3 * largest
    )
    assert peak_bytes(lambda: load_checkpoint(tmp_path, model)) < 2 * largest
