"""Memory is what the docs say, and stays flat over a long run."""

import ctypes
import functools
import gc
import sys

import pytest
import torch
from support.oracle import Stack, batch, in_backward, loss_of, wrap
from support.ranks import on_ranks
from support.stepping import BUILDERS, both_optimizers, fused, sharded_or_not
from torch import nn

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


def heap_bytes():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return info.uordblks + info.hblkhd


def bytes_and_objects_in_use():
    gc.collect()
    return heap_bytes(), sys.getallocatedblocks()


@pytest.mark.cpu_only
@pytest.mark.heavy
@on_ranks(2)
def test_10000_steps(rank):
    model = wrap(Stack(depth=3, dtype=torch.bfloat16), bucket_cap_mb=0.001)
    x = batch(rank)

    def train(steps):
        for step in range(steps):
            # Every 40th step has late gradients: by then the last nested one is forgotten.
            route = [(step + rank.index) % 2, 2]
            loss_of(model(x, route, reentrant=step % 40 == 0)).backward()
            model.zero_grad()

    # torch's flight recorder keeps the last 2,000 collectives.
    train(1000)
    before = bytes_and_objects_in_use()
    train(10_000)
    grown = [now - then for now, then in zip(bytes_and_objects_in_use(), before, strict=True)]
    print(f"rank {rank.index} grew by {grown[0]} bytes and {grown[1]} Python objects")
    # The smallest possible leak, one 32-byte block or one object a step, is several times this.
    assert grown[0] < 100_000 and grown[1] < 1000


class Wide(nn.Sequential):
    def __init__(self, rows=1024):
        super().__init__(*(nn.Embedding(rows, 512, dtype=torch.bfloat16) for _ in range(12)))

    def forward(self, tokens):
        return sum(table(tokens) for table in self).float().square().mean()


def bytes_in_use(device):
    gc.collect()
    return (
        torch.accelerator.memory_allocated(device)
        if device.type != "cpu"
        else bytes_and_objects_in_use()[0]
    )


def settled_bytes(rank):
    # Gloo's threads drop their scratch memory a moment after a collective completes.
    for _ in range(3):
        rank.gather(torch.zeros(1, device=rank.device))
    return bytes_in_use(rank.device)


@pytest.mark.heavy
@on_ranks(1, 2, 4)
@both_optimizers
@sharded_or_not
def test_bytes_per_parameter(rank, kind, shard):
    assert_bytes_per_parameter(rank, BUILDERS[kind], shard, of_state=12)


@pytest.mark.heavy
@on_ranks(4)
def test_bytes_per_parameter_with_bf16_moments(rank):
    build = functools.partial(fused, moments_dtype=torch.bfloat16)
    assert_bytes_per_parameter(rank, build, shard=True, of_state=8)


@pytest.mark.heavy
@pytest.mark.cpu_only
@on_ranks(4)
@pytest.mark.parametrize(("moments", "of_shard"), [(torch.float32, 16), (torch.bfloat16, 12)])
def test_bytes_per_parameter_with_sharded_gradients(rank, moments, of_shard):
    """Sampled whenever backward has passed a layer, which is when it holds most."""

    def trained(width):
        layers = (nn.Linear(width, width, bias=False, dtype=torch.bfloat16) for _ in range(48))
        model = wrap(nn.Sequential(*layers), bucket_cap_mb=1, shard_grads=True)
        optimizer = fused(model.parameters(), shard=True, moments_dtype=moments)
        for _ in range(2):
            optimizer.zero_grad()
            x = torch.ones(1, width, dtype=torch.bfloat16, requires_grad=True)
            for layer in model.module:
                x = layer(in_backward(x, lambda: samples.append(heap_bytes())))
            x.sum().backward()
            optimizer.step()
        return model, optimizer

    samples, numel = [], 48 * 512**2
    trained(8)
    before, samples = settled_bytes(rank), []
    _kept = trained(512)
    between, peak = ((held - before) / numel for held in (settled_bytes(rank), max(samples)))
    print(f"rank {rank.index}: {between:.3f} bytes between steps, {peak:.3f} in backward")
    assert between == pytest.approx(2 + of_shard / 4, rel=0.05)
    assert peak <= 1.05 * (2 + of_shard / 4) + 4 * 2**20 / numel


def assert_bytes_per_parameter(rank, build, shard, of_state):
    def trained(module):
        model = wrap(module.to(rank.device), bucket_cap_mb=None)
        optimizer = build(model.parameters(), shard=shard, max_grad_norm=1)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.arange(4, device=rank.device)).backward()
            optimizer.step()
        return model, optimizer

    # Imports and caches first.
    trained(Wide(rows=4))
    before = settled_bytes(rank)
    model, optimizer = trained(Wide())
    numel = sum(param.numel() for param in model.parameters())
    per_parameter = (settled_bytes(rank) - before) / numel
    model.release_grad_buffer()
    released = (settled_bytes(rank) - before) / numel
    print(f"rank {rank.index} of {rank.world}: {per_parameter:.3f} bytes, {released:.3f} released")
    assert per_parameter == pytest.approx(6 + of_state / (rank.world if shard else 1), rel=0.05)
    assert per_parameter - released == pytest.approx(4, rel=0.05)
    assert len(optimizer.state) == 12


@pytest.mark.heavy
@on_ranks(2)
def test_a_parameter_that_is_unfrozen_under_no_sync_leaves_no_copy_behind(rank):
    module = Wide().to(rank.device).float()
    module[0].requires_grad_(False)
    model, tokens = wrap(module, bucket_cap_mb=None), torch.arange(4, device=rank.device)
    optimizer = fused(model.parameters(), shard=True)
    model(tokens).backward()
    optimizer.zero_grad()
    before = settled_bytes(rank)
    module[0].requires_grad_(True)
    with model.no_sync():
        model(tokens).backward()
    model(tokens).backward()
    optimizer.zero_grad()
    assert settled_bytes(rank) - before == pytest.approx(module[0].weight.nbytes, rel=0.2)
