"""Among many ranks, agreements are relayed through small groups."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.oracle import Stack, Twins, batch, in_backward, loss_of
from support.ranks import on_ranks
from support.scripts import outcome, ranks_running

from gradbuf._comm import hierarchy


@pytest.mark.cpu_only
@pytest.mark.parametrize("world", [*range(1, 40), 121, 8 * 37, 1024])
def test_every_rank_hears_from_every_other(world):
    plans = [hierarchy.partners(rank, world) for rank in range(world)]
    heard = [1 << rank for rank in range(world)]
    for stage in zip(*plans, strict=True):
        assert all(stage[other] == members for members in stage for other in members)
        heard = [sum(heard[other] for other in members) for members in stage]
    assert heard == world * [2**world - 1]
    assert len(set(plans[0])) == len(plans[0])
    assert world != 1024 or list(map(len, plans[0])) == [8, 8, 8, 2]


def twins_in_stages(rank, group=None):
    with mock.patch.object(hierarchy, "MOST_PARTNERS", 2):
        return Twins(rank, Stack(), process_group=group or dist.new_group())


@on_ranks(4)
@pytest.mark.parametrize("wrappers", [1, 2])
def test_ranks_take_their_own_routes_or_none(rank, wrappers):
    group = dist.new_group()
    *_idle, twins = (twins_in_stages(rank, group) for _ in range(wrappers))

    def program(model, step):
        if rank.index != step % 4:
            loss_of(model(batch(rank, step), [rank.index, 4], reentrant=step % 3 == 2)).backward()
        model.finish_grad_sync()

    twins.train(program, steps=12)


def fail():
    raise MemoryError


@on_ranks(4)
def test_an_abort_reaches_every_rank(rank):
    twins = twins_in_stages(rank)
    output = twins.wrapped(batch(rank))
    with pytest.warns(RuntimeWarning, match="rank 3 of the group aborted"):
        try:
            loss_of(in_backward(output, fail) if rank.index == 3 else output).backward()
        except MemoryError:
            twins.wrapped.abort_step()
    twins.train(lambda model, step: loss_of(model(batch(rank, step))).backward(), steps=2)


@on_ranks(4)
def test_a_rank_that_waits_in_another_group_still_relays(rank):
    first, second = twins_in_stages(rank), twins_in_stages(rank)
    for models in ((first.wrapped, second.wrapped), (first.plain, second.plain)):
        losses = [loss_of(model(batch(rank))) for model in models]
        if rank.index == 0:
            torch.stack(losses).sum().backward()
        else:
            losses[1].backward()
            losses[0].backward()
    first.check()
    second.check()


@pytest.mark.cpu_only
def test_a_death_is_reported_to_ranks_that_never_talk_to_the_dead(tmp_path):
    script = """
        gradbuf._comm.hierarchy.MOST_PARTNERS = 2
        group = dist.new_group()
        model = gradbuf.DistributedDataParallel(torch.nn.Linear(8, 8), process_group=group)
        step()
        dist.barrier()
        if rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            model.finish_grad_sync()
        except RuntimeError as error:
            print("caught", "Missing: rank 3." in str(error), flush=True)
        sys.stdin.read()
    """
    with ranks_running(script, 4, tmp_path) as ranks:
        for survivor in ranks[:3]:
            assert next(line for line in survivor.stdout if "caught" in line) == "caught True\n"
        assert [outcome(survivor)[0] for survivor in ranks[:3]] == [0, 0, 0]
