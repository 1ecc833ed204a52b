"""Sharded state of format 1 was saved under the buckets that bucket_cap_mb=25 gives."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.oracle import wrap
from support.ranks import on_ranks
from support.stepping import BUILDERS, assert_identical, both_optimizers, snapshot
from torch import nn


def build(rank, kind, cap_mb):
    """The second parameter has a bucket to itself only under an explicit cap."""
    shapes = [(513, 1024), (100,), (1024, 513), (7,)]
    params = nn.ParameterList(torch.ones(shape, dtype=torch.bfloat16) for shape in shapes)
    model = wrap(params.to(rank.device), bucket_cap_mb=cap_mb)
    return model, BUILDERS[kind](model.parameters(), shard=True)


def step(rank, model, optimizer, seed):
    params = list(model.parameters())
    # Their sums are exact, so the order in which a layout adds them does not matter.
    grads = [rank.randn(*p.shape, seed=seed).round().to(p.dtype) * rank.world for p in params]
    torch.autograd.backward(params, grads)
    optimizer.step()
    model.zero_grad()


def format_1(optimizer):
    saved = optimizer.state_dict()
    saved["param_groups"][0]["gradbuf"]["version"] = 1
    return saved


@on_ranks(2)
@both_optimizers
def test_it_loads_under_the_default_buckets(rank, kind):
    old, new = build(rank, kind, 25), build(rank, kind, None)
    step(rank, *old, 0)
    new[0].load_state_dict(old[0].state_dict())
    saved = format_1(old[1])
    keys = [list(state) for state in saved["state"].values()]
    new[1].load_state_dict(saved)
    assert keys == [list(state) for state in saved["state"].values()]
    assert keys != [list(state) for state in new[1].state_dict()["state"].values()]
    for pair in (old, new):
        step(rank, *pair, 1)
    assert_identical(snapshot(*new), snapshot(*old))


@on_ranks(2)
def test_what_cannot_be_moved_is_refused_and_changes_nothing(rank):
    old, new = build(rank, "mixed", 25), build(rank, "mixed", None)
    step(rank, *old, 0), step(rank, *new, 1)
    before, everyones = snapshot(*new), [None, None]
    dist.all_gather_object(everyones, format_1(old[1]))
    with pytest.raises(ValueError, match="is a slice"):
        new[1].load_state_dict(everyones[0])
    everyones[rank.index]["state"][0]["block_scales"] = rank.randn(3)
    with pytest.raises(ValueError, match=r"block_scales.*bucket_cap_mb=25"):
        new[1].load_state_dict(everyones[rank.index])
    assert_identical(snapshot(*new), before)


@on_ranks(2)
@both_optimizers
def test_torchs_checkpoint_reads_it_under_the_default_buckets(rank, kind, tmp_path):
    old, new = build(rank, kind, 25), build(rank, kind, None)
    step(rank, *old, 0), step(rank, *new, 2)
    dcp.save({"model": old[0], "optimizer": format_1(old[1])}, checkpoint_id=tmp_path / "whole")
    dcp.load({"model": new[0], "optimizer": new[1]}, checkpoint_id=tmp_path / "whole")
    for pair in (old, new):
        step(rank, *pair, 1)
    assert_identical(snapshot(*new), snapshot(*old))

    one_ranks = format_1(old[1]) if rank.index == 0 else {}
    dcp.save({"optimizer": one_ranks}, checkpoint_id=tmp_path / "half")
    with pytest.raises(dcp.CheckpointException, match="do not make up a tensor"):
        dcp.load({"optimizer": new[1]}, checkpoint_id=tmp_path / "half")


def linear(rank, width):
    model = wrap(nn.Linear(64, width, bias=False).to(rank.device), bucket_cap_mb=None)
    optimizer = BUILDERS["fused"](model.parameters(), shard=True)
    step(rank, model, optimizer, 0)
    return model, optimizer


@on_ranks(2)
def test_the_shards_of_a_larger_parameter_are_not_read(rank, tmp_path):
    (_, larger), (_, smaller) = pairs = linear(rank, 64), linear(rank, 48)
    dcp.save({"optimizer": larger}, checkpoint_id=tmp_path)
    before = snapshot(*pairs[1])
    with pytest.raises(dcp.CheckpointException, match="do not make up a tensor"):
        dcp.load({"optimizer": smaller}, checkpoint_id=tmp_path)
    assert_identical(snapshot(*pairs[1]), before)


@on_ranks(2)
def test_ranks_may_load_in_turn_where_the_buckets_have_not_changed(rank):
    pair = linear(rank, 64)
    saved, before = format_1(pair[1]), snapshot(*pair)
    for turn in range(rank.world):
        if turn == rank.index:
            pair[1].load_state_dict(saved)
        dist.barrier()
    assert_identical(snapshot(*pair), before)
