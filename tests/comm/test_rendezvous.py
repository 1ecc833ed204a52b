"""When ranks compare notes: what a missing or differing one is told, and what the store keeps."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.oracle import Stack, batch, loss_of, wrap
from support.ranks import on_ranks
from support.stepping import fused, train
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import gradbuf

pytestmark = pytest.mark.cpu_only


def calls_on(model, group, folder):
    return {
        "wrap its model": lambda: wrap(Stack(1), process_group=group),
        "build the optimizer": lambda: fused(model.parameters()),
        "register_comm_hook": lambda: model.register_comm_hook(group, allreduce_hook),
        "save_checkpoint": lambda: gradbuf.save_checkpoint(folder, model, process_group=group),
        "load_checkpoint": lambda: gradbuf.load_checkpoint(folder, model, process_group=group),
    }


@on_ranks(2)
def test_a_wait_names_the_call_that_the_other_rank_did_not_make(rank, tmp_path):
    group = dist.new_group(timeout=timedelta(seconds=3))
    model = wrap(Stack(1), parallel_groups=gradbuf.ParallelGroups(data=group))
    calls = calls_on(model, group, tmp_path)
    calls["save_checkpoint"]()
    for caller, name in enumerate(["build the optimizer", "save_checkpoint", "load_checkpoint"]):
        if rank.index == caller % 2:
            with pytest.raises(RuntimeError, match=f"for rank {1 - rank.index}.*{name}"):
                calls[name]()
        dist.barrier()
    calls["load_checkpoint"]()
    dist.destroy_process_group(group)


@on_ranks(2)
def test_ranks_that_make_different_calls_are_told_both(rank, tmp_path):
    model = wrap(Stack(1))
    calls = calls_on(model, None, tmp_path)
    calls["save_checkpoint"]()
    for first, second in zip(calls, list(calls)[1:], strict=False):
        with pytest.raises(RuntimeError, match=f"rank 0 came to .*{first}.*rank 1 to .*{second}"):
            calls[second if rank.index else first]()
    train(rank, model, fused(model.parameters()), [0])


@on_ranks(3)
def test_the_store_does_not_grow(rank, tmp_path):
    def keys_after_a_run():
        model = wrap(Stack(1))
        optimizer = fused(model.parameters(), shard=True)
        train(rank, model, optimizer, [0])
        optimizer.full_state_dict()
        gradbuf.save_checkpoint(tmp_path, model, optimizer)
        gradbuf.load_checkpoint(tmp_path, model, optimizer)
        dist.barrier()
        keys = dist.distributed_c10d._get_default_store().num_keys()
        dist.barrier()
        return keys

    assert keys_after_a_run() == keys_after_a_run()


@on_ranks(2)
def test_a_buffer_that_comes_to_differ_is_named(rank):
    module = Stack(1)
    module.register_buffer("same", torch.zeros(2))
    module.register_buffer("cache", torch.zeros(2))
    model = wrap(module)
    module.cache = torch.zeros(2 + rank.index)
    with pytest.raises(RuntimeError, match=r"rank 0 has .*'cache'.*\(2,\).*rank 1 has .*\(3,\)"):
        loss_of(model(batch(rank))).backward()
