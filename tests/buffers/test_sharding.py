"""shard=True: slices, repeated syncs, and partial gradients that cannot be read."""

import copy
import itertools

import pytest
import torch
from support.late_group import late_group
from support.oracle import (
    ZEROING_STYLES,
    Stack,
    Twins,
    batch,
    in_backward,
    loss_of,
    owned,
    wrap,
)
from support.ranks import on_ranks
from support.stepping import Lockstep, assert_identical, fused
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from gradbuf._buffers.shard import Shard


@pytest.mark.cpu_only
@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 1, 3, 2)], ids=str)
def test_boxes_cover_a_slice_in_any_memory_order(shape):
    for order in itertools.permutations(range(len(shape))):
        whole = torch.empty_permuted(shape, order).copy_(
            torch.arange(torch.Size(shape).numel()).view(shape)
        )
        for start, stop in itertools.combinations_with_replacement(range(whole.numel() + 1), 2):
            part = Shard.of(whole, start, stop)
            flat = part.cut(whole)
            assert torch.equal(flat, whole.as_strided((stop - start,), (1,), start))
            boxes = list(part.boxes(flat))
            assert sum(box.numel() for _, box in boxes) == stop - start
            for corner, box in boxes:
                region = tuple(
                    slice(at, at + size) for at, size in zip(corner, box.shape, strict=True)
                )
                assert torch.equal(whole[region], box)


@on_ranks(2, 3)
@pytest.mark.parametrize("zeroing", ZEROING_STYLES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_syncs_without_zeroing_between_them(rank, zeroing, dtype):
    def program(model, step):
        loss_of(model(batch(rank, step), [0, 1, 2])).backward()
        loss_of(model(batch(rank, step + 10), [0, 3 + rank.index])).backward()
        if rank.index == step % 2:
            with model.no_sync():
                loss_of(model(batch(rank, step + 20), [1])).backward()
        model.finish_grad_sync()
        model.finish_grad_sync()

    # One bucket, so that the ranks' shards cut through parameters.
    module = Stack(dtype=dtype)
    module.extra = nn.Parameter(torch.zeros(200))
    Twins(rank, module, "sharded", bucket_cap_mb=1).train(program, zeroing=zeroing)


@pytest.mark.cpu_only
@on_ranks(2)
def test_buckets_are_reduce_scattered_during_backward(rank):
    model, group, counts = wrap(Stack().to(rank.device), "sharded"), late_group(), []
    for _ in range(2):
        before, all_reduces = group.reduce_scatters, group.all_reduces
        x = in_backward(model(batch(rank), [0]), lambda: counts.append(group.reduce_scatters))
        loss_of(model(x, [1 + rank.index])).backward()
    assert counts[1] - before == 5 and group.all_reduces == all_reduces


@on_ranks(2)
def test_a_comm_hook_works_with_sharding(rank):
    pair = Lockstep(rank, Stack(), fused, shard=True)
    pair.model.register_comm_hook(None, default_hooks.allreduce_hook)
    for step in range(2):
        for model in (pair.model, pair.plain):
            loss_of(model(batch(rank, step + 10))).backward()
        pair.step(lambda model, step=step: loss_of(model(batch(rank, step))))
    pair.check()


def unscale(model):
    scaler = torch.amp.GradScaler(model.device.type)
    scaler.scale(torch.ones((), device=model.device))
    scaler.unscale_(torch.optim.SGD(model.parameters()))


READERS = {
    "clip_grad_norm_": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1),
    "clip_grad_value_": lambda model: nn.utils.clip_grad_value_(model.parameters(), 1),
    "GradScaler": unscale,
    "an optimizer": lambda model: torch.optim.SGD(model.parameters()).step(),
    "a logger": lambda model: model.layers[0].weight.grad.data.norm(),
    "tolist": lambda model: model.layers[0].weight.grad.tolist(),
    "assigning .data": lambda model: setattr(
        model.layers[0].weight.grad, "data", torch.zeros(8, 8)
    ),
    "a mask": lambda model: (weight := model.layers[0].weight).grad.mul_(weight > 0),
}


@on_ranks(2)
@pytest.mark.parametrize("reader", READERS)
def test_using_a_partial_grad_raises(rank, reader):
    model = wrap(Stack().to(rank.device), "sharded")
    loss_of(model(batch(rank))).backward()
    with pytest.raises(
        RuntimeError, match=r"'layers.0.weight' is sharded.*max_grad_norm.*loss_scale"
    ):
        READERS[reader](model)
    assert "sharded gradient" in repr(model.layers[0].weight.grad)
    assert model.report().cast_bytes == 0


@on_ranks(2)
@pytest.mark.parametrize("way", ["loop", "foreach", "fill_", "mul_", "zeros_like"])
def test_every_usual_way_of_zeroing_in_place(rank, way):
    model = wrap(Stack().to(rank.device), "sharded")
    (loss_of(model(batch(rank))) * torch.nan).backward()
    model.to(rank.device)
    if way in ("loop", "foreach"):
        torch.optim.SGD(model.parameters(), foreach=way == "foreach").zero_grad(set_to_none=False)
    for param in model.parameters():
        if way == "zeros_like":
            param.grad = torch.zeros_like(param.grad)
        elif way in ("fill_", "mul_"):
            getattr(param.grad, way)(0)
    model.finish_grad_sync()
    assert not any(param.grad is None or param.main_grad.any() for param in model.parameters())


@on_ranks(2)
@pytest.mark.parametrize("zeroing", ["zero_grad", "zero_grad_buffer"])
@pytest.mark.parametrize("keep", ["itself", "alias"])
def test_a_kept_grad_does_not_become_the_next_gradient(rank, zeroing, keep):
    model = wrap(nn.Linear(2, 2).to(rank.device), "sharded")
    model.bias.sum().backward()
    kept = model.bias.grad if keep == "itself" else model.bias.grad.data.detach()
    getattr(model, zeroing)()
    (3 * model.bias.sum()).backward()
    kept.zero_()
    assert (owned(model.bias, model.bias.main_grad) == 3).all()
    # Stand-ins that nobody keeps are used again.
    address = id(model.bias.grad)
    model.zero_grad()
    model.bias.sum().backward()
    assert id(model.bias.grad) == address
    model.bias.grad = kept
    with pytest.raises(RuntimeError, match="'bias' is sharded"):
        model.finish_grad_sync()


@on_ranks(2)
def test_a_direct_writers_main_grad_may_be_edited_after_the_sync(rank):
    model = wrap(nn.Linear(1, 1, bias=False).to(rank.device), direct_grad_params=["weight"])
    optimizer = fused(model.parameters(), shard=True)
    model(torch.ones(1, device=rank.device)).backward()
    model.weight.main_grad.add_(2)
    optimizer.step()
    assert optimizer.grad_norm == 3


@on_ranks(2)
def test_what_sharding_refuses(rank):
    model = wrap(nn.Conv2d(3, 4, 3).to(rank.device))
    with model.join(), pytest.raises(RuntimeError, match=r"not possible under join\(\)"):
        fused(model.parameters(), shard=True)
    optimizer = fused(model.parameters(), shard=True)
    with pytest.raises(RuntimeError, match=r"join\(\) is not possible with shard=True"):
        model.join()
    with pytest.raises(RuntimeError, match="Give shard=True to all optimizers"):
        fused(model.parameters())
    model.release_grad_buffer()
    model.to(memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="memory format of 'weight' changed"):
        optimizer.step()


@on_ranks(2)
def test_two_sharded_optimizers_on_one_wrapper(rank):
    models = [wrap(copy.deepcopy(m).to(rank.device), bucket_cap_mb=1) for m in [Stack()] * 2]
    params = list(models[1].parameters())
    optimizers = [
        [fused(models[0].parameters())],
        [fused(part, shard=True, overlap_gather=True) for part in (params[::2], params[1::2])],
    ]
    for step, (model, own) in itertools.product(range(3), zip(models, optimizers, strict=True)):
        loss_of(model(batch(rank, step))).backward()
        for optimizer in own:
            optimizer.step()
            optimizer.zero_grad()
    assert_identical(models[1].state_dict(), models[0].state_dict())
