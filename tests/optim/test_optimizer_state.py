"""The optimizers' state_dict(), full_state_dict() and load_state_dict()."""

import copy
import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.oracle import WIDTH, Stack, batch, loss_of, wrap
from support.ranks import on_ranks
from support.stepping import (
    BUILDERS,
    Lockstep,
    assert_identical,
    both_optimizers,
    fused,
    loss_at,
    masters_of,
    mixed,
    sharded_or_not,
    snapshot,
    train,
)
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state

from gradbuf.optim import DynamicLossScale

BF16 = torch.bfloat16


@on_ranks(2)
@both_optimizers
@sharded_or_not
def test_state_moves_to_and_from_torch(rank, kind, shard):
    pair = Lockstep(rank, Stack(), BUILDERS[kind], shard=shard)
    for step in range(6):
        if step == 2:
            pair.reference = torch.optim.AdamW(pair.masters, lr=99, weight_decay=0.5)
            pair.reference.load_state_dict(pair.optimizer.full_state_dict(masters=False))
        if step == 4:
            pair.optimizer = BUILDERS[kind](pair.model.parameters(), shard=shard)
            pair.optimizer.load_state_dict(pair.reference.state_dict())
        pair.step(loss_at(rank, step))
    pair.check()


@on_ranks(2)
@both_optimizers
@sharded_or_not
@pytest.mark.parametrize("way", ["state_dict", "full_state_dict", "deepcopy", "offload"])
def test_a_copy_of_the_state_continues_bit_for_bit(rank, kind, shard, way):
    policy = DynamicLossScale(initial=4, growth_interval=3)
    build = functools.partial(BUILDERS[kind], shard=shard, loss_scale=policy)
    model = wrap(Stack(dtype=torch.float16).to(rank.device))
    optimizer = build(model.parameters())
    train(rank, model, optimizer, range(2))
    twin, second = copy.deepcopy((model, optimizer))
    if way == "offload":
        for state in second.state.values():
            state.update(
                {key: value.cpu().clone().to(value.device) for key, value in state.items()}
            )
    elif way != "deepcopy":
        second = build(twin.parameters())
        second.load_state_dict(getattr(optimizer, way)())
    for pair in ((model, optimizer), (twin, second)):
        train(rank, *pair, range(2, 5))
    assert_identical(snapshot(twin, second), snapshot(model, optimizer))
    assert second.scaler.get_scale() == 8


@on_ranks(2)
@both_optimizers
def test_state_that_does_not_fit_is_refused_and_changes_nothing(rank, kind):
    model = wrap(Stack(1, BF16).to(rank.device))
    optimizer = BUILDERS[kind](model.parameters(), shard=True)
    train(rank, model, optimizer, [0])
    before = snapshot(model, optimizer)
    shards = [None, None]
    torch.distributed.all_gather_object(shards, optimizer.state_dict())
    reshaped, newer = optimizer.full_state_dict(), optimizer.full_state_dict()
    reshaped["state"][1]["exp_avg"] = torch.zeros(3)
    newer["param_groups"][0]["gradbuf"]["version"] = 3
    for saved, message in [
        (shards[1 - rank.index], "'layers.0.weight' is a slice"),
        (reshaped, r"exp_avg of 'layers.0.bias' has shape \(3,\)"),
        (newer, "version 3"),
        (torch.optim.SGD(model.parameters()).state_dict(), "not AdamW's"),
        (torch.optim.AdamW([model.layers[0].bias]).state_dict(), r"sizes \[1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
    assert_identical(snapshot(model, optimizer), before)


@on_ranks(2)
@sharded_or_not
def test_torchs_own_checkpoint_tools(rank, shard, tmp_path):
    policy = DynamicLossScale(initial=4, growth_interval=1)
    runs = []
    for steps in (3, 1):
        # Each rank owns half of the one tensor, so their slices have the same shape.
        model = wrap(nn.Linear(WIDTH, 32, bias=False, dtype=BF16).to(rank.device))
        optimizer = fused(model.parameters(), shard=shard, loss_scale=policy)
        for step in range(steps):
            optimizer.scale_loss(loss_of(model(batch(rank, step).bfloat16()))).backward()
            optimizer.step(), optimizer.zero_grad()
        weights, state = dcp_state.get_state_dict(model, optimizer)
        (dcp.load if runs else dcp.save)({"m": weights, "o": state}, checkpoint_id=tmp_path)
        dcp_state.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        runs.append((snapshot(model, optimizer), optimizer.scaler.get_scale()))
    assert_identical(*runs)


@on_ranks(2)
def test_exported_masters_follow_edited_weights(rank):
    model = wrap(Stack(1, BF16).to(rank.device))
    optimizer = mixed(model.parameters(), torch.optim.SGD, shard=True)
    train(rank, model, optimizer, [0])
    model.layers[0].bias.data.fill_(3)
    assert (masters_of(optimizer)[1] == 3).all()
    assert optimizer.full_state_dict(masters=False)["state"] == {}


def trained(rank, kind, steps, **options):
    torch.manual_seed(steps)
    model = wrap(Stack(2, BF16).to(rank.device))
    policy = DynamicLossScale(initial=4, growth_interval=1)
    optimizer = BUILDERS[kind](model.parameters(), shard=True, **{"loss_scale": policy} | options)
    train(rank, model, optimizer, range(steps))
    return model, optimizer


@on_ranks(2)
@both_optimizers
@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("steps", [0, 1])
def test_torchs_full_state_dict_has_every_element(rank, kind, broadcast, steps):
    scale = {} if steps else {"loss_scale": None}
    first, second = trained(rank, kind, 3, **scale), trained(rank, kind, steps, **scale)
    options = functools.partial(dcp_state.StateDictOptions, full_state_dict=True)
    weights, state = dcp_state.get_state_dict(*first, options=options(cpu_offload=broadcast))
    whole = first[1].full_state_dict()["state"]
    if rank.index == 0 or not broadcast:
        assert_identical(list(state["state"].values()), list(whole.values()))
    dist_options = options(broadcast_from_rank0=broadcast)
    dcp_state.set_model_state_dict(second[0], weights, options=dist_options)
    dcp_state.set_optimizer_state_dict(*second, state, options=dist_options)
    for pair in (first, second):
        train(rank, *pair, [3])
    assert_identical(snapshot(*second), snapshot(*first))
    assert second[1].scaler.get_scale() == first[1].scaler.get_scale()


@on_ranks(2)
def test_slices_and_whole_state_are_never_taken_for_each_other(rank):
    first, second = trained(rank, "fused", 3), trained(rank, "fused", 1)
    before, share = snapshot(*second), dcp_state.get_optimizer_state_dict(*first)
    assert all("exp_avg" not in state for state in share["state"].values())
    options = functools.partial(dcp_state.StateDictOptions, full_state_dict=True)
    with pytest.raises(RuntimeError, match="broadcast_from_rank0 needs the full state"):
        dcp_state.set_optimizer_state_dict(
            *second, {} if rank.index else share, options=options(broadcast_from_rank0=True)
        )
    whole, own = first[1].full_state_dict(), first[1].state_dict()
    (key,) = [key for key in own["state"][0] if key.startswith("exp_avg@")]
    for entries in (
        own["state"][0] | whole["state"][0],
        own["state"][0] | {"other@0:1@0,1": torch.zeros(1)},
        {k: v for k, v in whole["state"][0].items() if k != "exp_avg"}
        | {key: own["state"][0][key]},
    ):
        with pytest.raises(ValueError, match="mixes a slice with whole tensors"):
            second[1].load_state_dict(own | {"state": own["state"] | {0: entries}})
    assert_identical(snapshot(*second), before)
    second[0].load_state_dict(first[0].state_dict())
    dcp_state.set_optimizer_state_dict(*second, share, options=options())
    assert_identical(snapshot(*second), snapshot(*first))


@on_ranks(2)
def test_ranks_with_different_entries_raise_before_they_gather(rank):
    _, optimizer = trained(rank, "fused", 1)
    if rank.index:
        optimizer.state.popitem()
    with pytest.raises(RuntimeError, match=r"cannot be joined: .*no state in 'layers\.1\.bias'"):
        optimizer.full_state_dict()


@on_ranks(1)
@both_optimizers
def test_a_load_that_fails_late_changes_nothing(rank, kind):
    first, second, twin = (trained(rank, kind, steps) for steps in (3, 1, 1))
    saved = first[1].state_dict()
    saved["param_groups"][0] |= {"lr": 5.0, "novelty": 1}
    saved["param_groups"][0]["gradbuf"] |= {"skipped_steps": 3, "shared_state": [{"count": 1}]}
    with second[1].register_load_state_dict_post_hook(lambda _: 1 / 0):
        with pytest.raises(ZeroDivisionError):
            second[1].load_state_dict(saved)
    assert second[1].state_dict()["param_groups"] == twin[1].state_dict()["param_groups"]
    for pair in (second, twin):
        train(rank, *pair, [1])
    assert_identical(snapshot(*second), snapshot(*twin))
