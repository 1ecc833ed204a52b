"""A 16-bit wire on ranks that claim different nodes. A letter for each rank names its node."""

import os
import socket
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.nodes import BytesLeaving, placed
from support.oracle import Stack, batch, loss_of, normal_step, owned, wrap
from support.ranks import on_ranks
from support.stepping import fused, sharded_or_not
from torch import nn
from torch.distributed import distributed_c10d as c10d

from gradbuf import _C
from gradbuf._comm import nodes
from gradbuf._comm.nodes import Placement
from gradbuf._torch.c10d import timeout

BF16 = torch.bfloat16


def comm_of(model):
    return model._engine_group.dense.comm


def check_roundings(rank, names, wire, shard):
    grads = [rank.randn(numel, seed=numel) for numel in (5, 700, 0, 3000)]
    # Sums of these are exact in fp32, in any order.
    grads = [(grad * 2**12).round() / 2**12 * rank.world for grad in grads]
    params = nn.ParameterList(torch.zeros_like(grad) for grad in grads)
    with placed(rank, names) as group:
        model = wrap(params, process_group=group, wire_dtype=wire)
        if shard:
            fused(model.parameters(), shard=True)
        torch.autograd.backward(list(params), grads)
    for param, grad in zip(params, grads, strict=True):
        if grad.numel():
            each = torch.stack(rank.gather(grad)) / rank.world
            sent = [each[list(team)].sum(0).to(wire) for team in Placement.of(names).teams]
            mean = torch.stack(sent).float().sum(0)
            mean = mean if shard else mean.to(wire).float()
            assert torch.equal(owned(param, param.main_grad), owned(param, mean))


@on_ranks(4)
@pytest.mark.parametrize(
    ("names", "wire"), [("aabb", BF16), ("abab", torch.float16), ("abba", BF16), ("aaba", BF16)]
)
@sharded_or_not
def test_each_nodes_sum_is_rounded_once_and_the_mean_once_more(rank, names, wire, shard):
    check_roundings(rank, names, wire, shard)


@pytest.mark.heavy
@on_ranks(6)
def test_uneven_nodes_and_a_grid_that_is_not_square(rank):
    for names in ("abaaba", "abbaab"):
        for shard in (False, True):
            check_roundings(rank, names, BF16, shard)


@on_ranks(4)
@sharded_or_not
@pytest.mark.parametrize("one_group", [False, True])
def test_irregular_steps_beside_an_fp32_wrapper(rank, shard, one_group):
    module, twin = Stack().to(rank.device), Stack().to(rank.device)
    twin.load_state_dict(module.state_dict())
    with placed(rank, "abab") as group:
        exact = wrap(twin, process_group=group if one_group else None)
        narrow = wrap(module, process_group=group, wire_dtype=BF16)
        if shard:
            fused(narrow.parameters(), shard=True)
        late = []
        for step in range(4):
            for model in (exact, narrow):
                if rank.index != step:
                    route = [0, 1 + (step + rank.index) % 4] + [5] * (1 + step)
                    loss_of(model(batch(rank, step), route, reentrant=True)).backward()
                model.finish_grad_sync()
            late += narrow.report().late
            for ours, theirs in zip(narrow.parameters(), exact.parameters(), strict=True):
                assert (ours.grad is None) == (theirs.grad is None)
                error = owned(ours, ours.main_grad - theirs.main_grad).abs()
                # Ranks' gradients may cancel, so this is relative to the tensor's largest.
                assert (error <= 2**-6 * theirs.main_grad.abs().max()).all()
            exact.zero_grad(), narrow.zero_grad()
    # With two wrappers, whether a bucket leaves early depends on when the opening message arrives.
    assert late or one_group


@on_ranks(4)
@pytest.mark.parametrize("names", ["aabb", "abab"])
@sharded_or_not
def test_the_bytes_that_leave_a_node(rank, names, shard):
    numel, left = 2**17, {}
    with placed(rank, names) as group:
        for wire in (torch.float32, BF16):
            params = nn.ParameterList([torch.zeros(numel, device=rank.device)])
            model = wrap(params, process_group=group, wire_dtype=wire)
            if shard:
                fused(model.parameters(), shard=True)
            with model.no_sync():
                params[0].sum().backward()
            with BytesLeaving(rank, names) as counter:
                model.finish_grad_sync()
            left[wire] = counter.of_this_node() / numel
    assert left[BF16] == Placement.of(names).bytes_leaving(narrow=True, sharded=shard)
    assert left[torch.float32] >= Placement.of(names).bytes_leaving(narrow=False, sharded=shard)
    assert left[BF16] <= 0.55 * left[torch.float32]


@on_ranks(4)
def test_communicators_are_made_once_and_only_if_needed(rank):
    for names, wires, expected in (
        ("aabb", [torch.float32, BF16, torch.float16], [2, 4, 4]),
        ("aaaa", [BF16], [2]),
        ("abcd", [BF16], [2]),
    ):
        with placed(rank, names) as group:
            for wire, count in zip(wires, expected, strict=True):
                model = wrap(Stack(1).to(rank.device), process_group=group, wire_dtype=wire)
                assert len(comm_of(model)._owned) == count
        assert not comm_of(model)._owned


@on_ranks(4)
def test_they_follow_the_timeout_and_an_abort(rank):
    with placed(rank, "aabb", end=c10d._abort_process_group) as group:
        model = wrap(Stack().to(rank.device), process_group=group, wire_dtype=BF16)
        group.set_timeout(timedelta(seconds=50))
        normal_step(rank)(model, 0)
        assert list(map(timeout, comm_of(model)._owned)) == 4 * [50]
        model.zero_grad()
        if rank.index == 0:
            watchdog = threading.Timer(0.3, group.abort)
            watchdog.start()
            with pytest.raises(RuntimeError, match=r"aborted|destroyed"):
                normal_step(rank)(model, 1)
            watchdog.join()
        dist.barrier()
    assert not comm_of(model)._on_device


@pytest.mark.cpu_only
def test_no_abort_waits_for_another():
    barrier, ended = threading.Barrier(3, timeout=20), []

    class WaitsForTheDevice(dist.ProcessGroup):
        def abort(self):
            ended.append(barrier.wait())

    groups = [WaitsForTheDevice(0, 1) for _ in range(3)]
    _C.abort_together(groups)
    assert sorted(ended) == [0, 1, 2]


@pytest.mark.cpu_only
def test_a_node_is_known_by_its_name_unless_nccl_is_told_otherwise():
    def identity(name, **environment):
        with (
            mock.patch.object(socket, "gethostname", lambda: name),
            mock.patch.dict(os.environ, environment, clear=True),
        ):
            return nodes.identity()

    assert identity("a") == identity("a") != identity("b")
    assert identity("a", NCCL_HOSTID="1") == identity("b", NCCL_HOSTID="1")
    assert identity("a", NCCL_HOSTID="1") != identity("a", NCCL_HOSTID="2")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("sizes", "can_form_teams", "saves"),
    [
        ([1], True, False),
        ([8], True, True),
        (16 * [1], True, True),
        (16 * [8], True, True),
        (16 * [8], False, False),
        ([8, 8, 7], True, False),
        ([*15 * [8], 2], True, False),
    ],
)
def test_where_16_bits_save_bytes(sizes, can_form_teams, saves):
    names = [str(node) for node, size in enumerate(sizes) for _ in range(size)]
    assert Placement.of(names, can_form_teams).narrow_wire_saves == saves
