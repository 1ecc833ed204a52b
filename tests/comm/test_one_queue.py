"""Where a rank's communicators share one queue, all ranks must launch in one order."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, seed, settings
from support import programs
from support.fused import FusedStack
from support.nodes import placed
from support.oracle import Stack, Twins, batch, in_backward, loss_of, wrap
from support.ranks import on_ranks

import gradbuf

POOL = "one queue"
ENVIRONMENT = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
pytestmark = pytest.mark.accelerator


def around_a_collective(rank, model, first, second, reentrant=False):
    """As around SyncBatchNorm or an expert's all-to-all."""
    ones = torch.ones(1, device=rank.device)
    x = in_backward(model(batch(rank), first, reentrant), lambda: dist.all_reduce(ones))
    loss_of(model(x, second, reentrant)).backward()


def left_early(report):
    return sum(bucket.left_early for bucket in report.buckets)


@on_ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("setup", ["plain", "sharded"])
def test_different_unused_layers_around_a_collective(rank, reentrant, setup):
    def program(model, step):
        routes = ([0, 5], [3]) if rank.index and step > 2 else ([0, 3], [5])
        around_a_collective(rank, model, *routes, reentrant)

    Twins(rank, Stack(), setup).train(program, steps=7)


@on_ranks(2)
def test_equal_graphs_overlap_and_unequal_ones_do_not(rank):
    def program(model, step):
        route = range(rank.index if step == 3 else 0, 3)
        around_a_collective(rank, model, route, [3, 4, 5])

    reports = Twins(rank, Stack()).train(program, steps=6)
    assert list(map(left_early, reports)) == [0, 6, 6, 0, 6, 6]
    assert not any(report.late for report in reports)


@on_ranks(2)
def test_checkpointed_direct_writers_overlap_from_the_third_step(rank):
    weights = [f"layers.{index}.weight" for index in range(6)]
    twins = Twins(rank, FusedStack(), direct_grad_params=weights)
    reports = twins.train(
        lambda model, step: around_a_collective(rank, model, [0, 1, 2], [3, 4, 5], reentrant=True)
    )
    # No point of the outer graph follows the last checkpointed region.
    assert list(map(left_early, reports)) == [0, 0, 5, 5]
    assert not any(report.late for report in reports)


@on_ranks(2)
def test_a_rank_without_a_backward(rank):
    def program(model, step):
        if (step, rank.index) != (2, 1):
            loss_of(model(batch(rank, step))).backward()
        model.finish_grad_sync()

    assert list(map(left_early, Twins(rank, Stack()).train(program))) == [0, 6, 0, 6]


@on_ranks(4)
def test_experts_that_get_no_token_on_some_ranks(rank):
    module = Stack(depth=3).to(rank.device)
    groups = gradbuf.parallel_groups(expert=2)
    model = wrap(module, parallel_groups=groups, expert_params=list(module.layers[2].parameters()))
    for step in range(6):
        model.zero_grad()
        around_a_collective(rank, model, [0], [1] if step - 2 == rank.index else [1, 2])
        rank.assert_same_everywhere([module.layers[1].weight.grad])
        experts = rank.gather(module.layers[2].weight.main_grad)
        assert torch.equal(experts[0], experts[2]) and experts[0].any()


@on_ranks(4)
def test_a_16_bit_wire_between_nodes(rank):
    with placed(rank, "abab") as group:
        model = wrap(Stack().to(rank.device), process_group=group, wire_dtype=torch.bfloat16)
        early = []
        for step in range(4):
            model.zero_grad()
            around_a_collective(rank, model, range(rank.index % 2 * (step == 2), 3), [3, 4, 5])
            early.append(left_early(model.report()))
    assert early == [0, 6, 0, 6]
    rank.assert_same_everywhere(param.grad for param in model.parameters())


def run(rank, program):
    return programs.run(rank, program)


def test_random_programs_whose_steps_repeat(pools, request):
    """A timetable is followed only once a graph has come before."""

    @seed(request.config.getoption("--fuzz-seed"))
    @settings(
        max_examples=request.config.getoption("--programs") // 2,
        deadline=None,
        database=None,
        suppress_health_check=HealthCheck,
    )
    @given(programs.repetitive_programs())
    def check(program):
        early.append("with an early bucket" in pools.run(program.world, run, program=program)[0])

    early = []
    check()
    assert any(early)
