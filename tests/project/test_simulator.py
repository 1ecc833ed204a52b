"""The simulated device reports each planted hazard, and is quiet once it is mended."""

import contextlib
import os
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import simulator
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.scripts import ROOT, environment

pytestmark = pytest.mark.sim


def missing_wait(mended, main, side):
    ones = torch.ones(8, device="sim")
    if mended:
        side.wait_stream(main)
    with side:
        ones * 2
    return ones


def early_reuse(mended, main, side):
    ones = torch.ones(8, device="sim")
    side.wait_stream(main)
    with side:
        ones * 2
    if mended:
        ones.record_stream(side)
    del ones
    torch.zeros(8, device="sim")


def rewritten_upload(mended, main, side):
    staged = torch.ones(8, pin_memory=True)
    staged.to("sim", non_blocking=True)
    if mended:
        main.synchronize()
    staged.add_(1)


def host_wait(mended, main, side):
    total = torch.ones(8, device="sim").sum()
    with simulator.no_host_waits():
        total.to("cpu", non_blocking=True) if mended else total.item()


PLANTED = {
    "race": missing_wait,
    "reuse": early_reuse,
    "pinned": rewritten_upload,
    "wait": host_wait,
}


@pytest.mark.parametrize("kind", PLANTED)
@pytest.mark.parametrize("mended", [False, True])
def test_a_planted_hazard(kind, mended):
    torch.accelerator.synchronize()
    _kept = PLANTED[kind](mended, torch.accelerator.current_stream(), torch.Stream("sim"))
    torch.accelerator.synchronize()
    assert {hazard.kind for hazard in simulator.take_hazards()} == (set() if mended else {kind})


def test_a_download_is_not_there_until_the_host_has_waited():
    copy = torch.ones(4, device="sim").to("cpu", non_blocking=True)
    event = torch.accelerator.current_stream().record_event()
    assert not event.query() and copy.isnan().all()
    event.synchronize()
    assert event.query() and (copy == 1).all()


def test_a_hazard_fails_a_script():
    script = "import torch; x = torch.ones(4, device='sim')\nwith torch.Stream('sim'): x.add_(1)"
    done = subprocess.run(
        [sys.executable, "-m", "simulator", "-c", script],
        env=environment(PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "sim: race: a write of 16 bytes" in done.stderr


def connected_groups(count, tensor):
    groups = [dist.new_group(timeout=timedelta(seconds=2)) for _ in range(count)]
    for group in groups:
        dist.all_reduce(tensor, group=group)
    return groups


@on_ranks(2)
def test_a_collective_is_ordered_by_its_wait_alone(rank):
    ones = torch.ones(4, device=rank.device)
    work = dist.all_reduce(ones, async_op=True)
    ones.clone()
    assert [hazard.kind for hazard in simulator.take_hazards()] == ["race"]
    work.wait()
    assert (ones == 2).all()


@on_ranks(2)
def test_a_device_wide_wait_blocks_until_the_peers_have_joined(rank):
    ones = torch.ones(4, device=rank.device)
    (group,) = connected_groups(1, ones)
    if rank.index == 0:
        work = dist.all_reduce(ones, group=group, async_op=True)
        # It ends at the group's timeout, since rank 1 joins only after this barrier.
        torch.accelerator.synchronize()
    dist.barrier()
    with pytest.raises(RuntimeError, match=r"Timed out|closed|reset"):
        work.wait() if rank.index == 0 else dist.all_reduce(ones, group=group)


@on_ranks(2)
@pytest.mark.parametrize("strict", [False, True])
def test_opposite_launch_orders_hang_only_in_one_queue(rank, strict):
    tensors = [torch.ones(4, device=rank.device) for _ in range(2)]
    with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1" if strict else "8"):
        groups = connected_groups(2, torch.ones(1, device=rank.device))
    order = [rank.index, 1 - rank.index]
    works = [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]
    torch.accelerator.synchronize()
    with pytest.raises(RuntimeError) if strict else contextlib.nullcontext():
        for work in works:
            work.wait()
    assert strict or all((tensor == 2).all() for tensor in tensors)
