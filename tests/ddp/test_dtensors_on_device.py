"""DTensor parameters on a device with streams."""

import contextlib

import pytest
import torch
from support.placed_model import MODES, TOKENS, WIDTH, Net, mesh_of, split, whole
from support.ranks import on_ranks
from support.streams import allocate_on_every_stream, new_streams, no_host_waits

from gradbuf import DistributedDataParallel

pytestmark = pytest.mark.accelerator


@on_ranks(4)
@pytest.mark.parametrize("mode", ["sharded", "shard_grads"])
def test_training_on_another_stream_than_wrapping(rank, mode):
    mesh, results = mesh_of(rank.device.type, dp=2, tp=2), []
    x = torch.randn(2, TOKENS, WIDTH).to(rank.device)
    for moves in (False, True):
        torch.manual_seed(0)
        net = split(Net().to(rank.device), mesh["tp"])
        model = DistributedDataParallel(net, device_mesh=mesh["dp"], **MODES[mode][0])
        optimizer = MODES[mode][1](net.parameters())
        torch.accelerator.synchronize()
        with new_streams(rank, 1)[0] if moves else contextlib.nullcontext():
            for step in range(3):
                may_wait = step < 2 or mode == "shard_grads"
                with contextlib.nullcontext() if may_wait else no_host_waits(rank):
                    model(x).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    allocate_on_every_stream(rank)
        torch.accelerator.synchronize()
        results.append([whole(param).cpu() for param in net.parameters()])
    torch.testing.assert_close(*results, rtol=0, atol=0)
