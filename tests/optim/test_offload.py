"""offload_state() and restore_state(). The oracle is the same run without them."""

import copy
import functools
import gc
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.oracle import Stack, wrap
from support.ranks import on_ranks
from support.stepping import assert_identical, fused, loss_at, mixed, snapshot, train
from support.streams import allocate_on_every_stream, hold_up, new_streams
from torch import optim
from torch.utils._pytree import tree_leaves

from gradbuf import load_checkpoint, save_checkpoint
from gradbuf.optim import MixedPrecisionOptimizer, _offload

BF16 = torch.bfloat16


def muon(params, **options):
    params = list(params)
    return MixedPrecisionOptimizer([optim.Muon(params[::2]), optim.NAdam(params[1::2])], **options)


WAYS = {
    "fused": fused,
    "overlapped bf16": functools.partial(
        fused, shard=True, overlap_gather=True, moments_dtype=BF16
    ),
    "mixed": mixed,
    "muon": functools.partial(muon, shard=True),
}
every_way = pytest.mark.parametrize("way", WAYS)
sharded_ways = pytest.mark.parametrize("way", ["overlapped bf16", "muon"])


def build(rank, way, steps=0, seed=0):
    torch.manual_seed(seed)
    model = wrap(Stack(2, BF16).to(rank.device), bucket_cap_mb=1)
    optimizer = WAYS[way](model.parameters())
    train(rank, model, optimizer, range(steps))
    return model, optimizer


def tensors_of(optimizer):
    return [leaf for leaf in tree_leaves(list(optimizer.state.values())) if torch.is_tensor(leaf)]


def places(optimizer):
    return [tensor.device for tensor in tensors_of(optimizer)]


def is_on_host(optimizer):
    return {device.type for device in places(optimizer)} == {"cpu"}


def assert_goes_on(rank, ours, theirs, step):
    for pair in (ours, theirs):
        train(rank, *pair, [step])
    assert_identical(snapshot(*ours), snapshot(*theirs))
    assert places(ours[1]) == places(theirs[1])


@on_ranks(2)
@every_way
def test_training_is_the_same_bit_for_bit(rank, way):
    (model, optimizer), straight = build(rank, way), build(rank, way, 3)
    for step in range(3):
        with torch.inference_mode():
            optimizer.offload_state(), optimizer.offload_state()
            model.release_grad_buffer()
            loss_at(rank, step)(model)
            if step == 1:
                optimizer.restore_state()
        train(rank, model, optimizer, [step])
    optimizer.offload_state()
    assert is_on_host(optimizer)
    assert_goes_on(rank, (model, optimizer), straight, 3)


@pytest.mark.accelerator
@on_ranks(2)
@every_way
def test_the_devices_memory_is_freed(rank, way):
    def allocated():
        gc.collect()
        return torch.accelerator.memory_allocated(rank.device)

    model, optimizer = build(rank, way)
    optimizer.offload_state()
    before = allocated()
    train(rank, model, optimizer, range(2))
    state = sum(tensor.nbytes for tensor in tensors_of(optimizer) if not tensor.is_cpu)
    trained = allocated()
    optimizer.offload_state()
    # What stays is the last step's outcome and the loss scale. CUDA rounds each up to 512 bytes.
    assert trained - allocated() >= state > 0
    assert allocated() - before <= (128 if rank.device.type == "sim" else 1024)
    optimizer.restore_state()
    assert allocated() - before >= state


@pytest.mark.accelerator
@on_ranks(2)
@pytest.mark.parametrize("way", ["fused", "overlapped bf16"])
def test_each_call_may_have_a_stream_of_its_own(rank, way):
    straight = build(rank, way, 3)
    training, leaving, returning = new_streams(rank, 3)
    with training:
        model, optimizer = build(rank, way)
    for step in range(3):
        with training:
            hold_up(rank)
            train(rank, model, optimizer, [step])
        with leaving:
            optimizer.offload_state()
        on_host = [tensor.clone() for tensor in tensors_of(optimizer)]
        allocate_on_every_stream(rank)
        with returning:
            hold_up(rank)
            optimizer.restore_state()
    torch.accelerator.synchronize()
    assert_identical(on_host, tensors_of(straight[1]))
    assert_identical(snapshot(model, optimizer), snapshot(*straight))


@pytest.mark.accelerator
@on_ranks(1)
def test_a_step_may_free_what_another_stream_brought_back(rank):
    straight = build(rank, "fused", 2)
    model, optimizer = build(rank, "fused", 1)
    optimizer.offload_state()
    training, returning = new_streams(rank, 2)
    with returning:
        optimizer.restore_state()
    with training:
        hold_up(rank)
        train(rank, model, optimizer, [1])
    allocate_on_every_stream(rank)
    torch.accelerator.synchronize()
    assert_identical(snapshot(model, optimizer), snapshot(*straight))


@pytest.mark.accelerator
@on_ranks(2)
@sharded_ways
def test_saving_loading_and_wrapping_again_leave_it_on_the_host(rank, way, tmp_path):
    model, optimizer = source = build(rank, way, 2)
    expected = snapshot(*source)
    optimizer.offload_state()
    assert_identical(snapshot(*source), expected)
    save_checkpoint(tmp_path / "ours", *source)
    dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path / "torch's")
    loads = [
        lambda pair: load_checkpoint(tmp_path / "ours", *pair),
        lambda pair: dcp.load({"optimizer": pair[1]}, checkpoint_id=tmp_path / "torch's"),
        lambda pair: pair[1].load_state_dict(optimizer.state_dict()),
    ]
    copies = [copy.deepcopy(source)]
    for steps, load in enumerate(loads):
        copies.append(pair := build(rank, way, steps % 2, seed=1))
        pair[1].offload_state()
        pair[0].load_state_dict(model.state_dict())
        load(pair)
        assert is_on_host(pair[1])
    copies.append((wrap(model.module), optimizer))
    assert_identical(snapshot(*copies[-1]), expected)
    assert is_on_host(optimizer)
    straight = snapshot(*build(rank, way, 3))
    for pair in copies:
        train(rank, *pair, [2])
        assert_identical(snapshot(*pair), straight)


def failing_third_copy(on_this_rank=True):
    start, calls = _offload._start_copy, iter(range(10**6))

    def copy_or_fail(*args):
        if next(calls) == 2 and on_this_rank:
            raise torch.OutOfMemoryError("no room")
        return start(*args)

    return mock.patch.object(_offload, "_start_copy", copy_or_fail)


@pytest.mark.accelerator
@on_ranks(2)
@sharded_ways
def test_a_failure_part_way_loses_nothing(rank, way):
    (model, optimizer), straight = build(rank, way, 1), build(rank, way, 2)
    before, saved = places(optimizer), straight[1].state_dict()
    with failing_third_copy(), pytest.raises(torch.OutOfMemoryError):
        optimizer.offload_state()
    assert places(optimizer) == before
    optimizer.offload_state()
    for call in (optimizer.restore_state, functools.partial(optimizer.load_state_dict, saved)):
        with failing_third_copy(), pytest.raises(torch.OutOfMemoryError):
            call()
        assert is_on_host(optimizer)
    loss_at(rank, 1)(model).backward()
    with failing_third_copy(rank.index == 1), pytest.raises(RuntimeError, match="no room"):
        optimizer.step()
    optimizer.step(), optimizer.zero_grad()
    assert_goes_on(rank, (model, optimizer), straight, 2)


class Averaging(optim.SGD):
    """Its state is nested, and has a tensor that all parameters share and one on the host."""

    def step(self):
        params = self.param_groups[0]["params"]
        shared = self.state[params[0]].get("shared", params[0].new_zeros(()))
        shared += 1
        for param in params:
            fresh = {"shared": shared, "nest": {"sums": [param * 0]}, "host": torch.ones(2)}
            state = self.state[param] = fresh | self.state[param]
            param.sub_(param.grad / state["shared"])
            state["nest"]["sums"][0].add_(param)

    @torch.no_grad()
    def average(self):
        for param in self.param_groups[0]["params"]:
            param.copy_(self.state[param]["nest"]["sums"][0] / self.state[param]["shared"])


@pytest.mark.accelerator
@on_ranks(1)
def test_an_inner_optimizer_finds_its_state_as_it_left_it(rank):
    with mock.patch.dict(WAYS, averaging=functools.partial(mixed, inner=Averaging)):
        ours, straight = build(rank, "averaging", 2), build(rank, "averaging", 2)
    ours[1].offload_state()
    assert is_on_host(ours[1])
    ours[1].average(), straight[1].average()
    assert_goes_on(rank, ours, straight, 2)
