"""A model that the user has split over groups of their own."""

import functools

import pytest
import torch
import torch.distributed as dist
from support.oracle import wrap
from support.ranks import on_ranks
from support.stepping import BUILDERS, assert_identical, both_optimizers, fused, sharded_or_not
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import gradbuf


@functools.cache
def mesh_on(device_type):
    """Neighbouring ranks differ by data, which parallel_groups() never arranges."""
    return init_device_mesh(device_type, (2, 2), mesh_dim_names=("other", "dp"))


def halves(rank):
    module = nn.ParameterDict({"replicated": torch.ones(4), "part": torch.ones(4)})
    module["part"].tensor_model_parallel = True
    return module.to(rank.device)


def backward(module, slope):
    (module["replicated"].sum() + module["part"].sum() * slope).backward()


@on_ranks(4)
@both_optimizers
@sharded_or_not
@pytest.mark.parametrize("axis", ["tensor", "pipeline"])
def test_one_norm_and_one_skip_for_the_whole_model(rank, kind, shard, axis):
    mesh = mesh_on(rank.device.type)
    groups = gradbuf.ParallelGroups(data=mesh["dp"], **{axis: mesh["other"].get_group()})
    model = wrap(module := halves(rank), parallel_groups=groups)
    optimizer = BUILDERS[kind](model.parameters(), max_grad_norm=1, shard=shard)
    backward(module, 3 + rank.index // 2)
    optimizer.step()
    optimizer.zero_grad()
    replicated = 4 if axis == "tensor" else 8
    assert float(optimizer.grad_norm) == pytest.approx((replicated + 4 * 9 + 4 * 16) ** 0.5)
    before = module["replicated"].detach().clone()
    backward(module, torch.inf if rank.index == 3 else 1)
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
        assert optimizer.skipped_steps == 1
        # On a GPU, AdamW's warning would come with the next step.
        optimizer._gradients.skips.report()
    assert torch.equal(module["replicated"], before)


@on_ranks(4)
def test_two_split_models_side_by_side(rank):
    pair = mesh_on(rank.device.type)["other"]
    alone, _ = dist.new_subgroups_by_enumeration([[index] for index in range(4)])
    model = wrap(
        module := halves(rank), parallel_groups=gradbuf.ParallelGroups(data=alone, tensor=pair)
    )
    optimizer = fused(model.parameters())
    for _ in range(1 + rank.index % 2):
        optimizer.zero_grad()
        backward(module, rank.index)
        optimizer.step()
    squares = 4 + 4 * sum(index**2 for index in range(rank.index % 2, 4, 2))
    assert float(optimizer.grad_norm) == pytest.approx(squares**0.5)
    dist.destroy_process_group(alone)


@on_ranks(4)
def test_a_checkpoint_keeps_each_part(rank, tmp_path):
    mesh = mesh_on(rank.device.type)
    groups = gradbuf.ParallelGroups(data=mesh["dp"], tensor=mesh["other"])
    saved, loaded = (wrap(halves(rank), parallel_groups=groups) for _ in range(2))
    saved.module["part"].data.fill_(5 + rank.index // 2)
    gradbuf.save_checkpoint(tmp_path, saved)
    gradbuf.load_checkpoint(tmp_path, loaded)
    assert_identical(loaded.state_dict(), saved.state_dict())


@on_ranks(4)
def test_a_subgroup_warns_until_it_is_described(rank):
    data, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    model = wrap(module := halves(rank), process_group=data)
    with pytest.warns(RuntimeWarning, match=r"2 of the 4 ranks.*ParallelGroups\(data="):
        fused(model.parameters())
    model = wrap(module, parallel_groups=gradbuf.ParallelGroups(data=data))
    optimizer = fused(model.parameters())
    backward(module, rank.index // 2)
    optimizer.step()
    assert float(optimizer.grad_norm) == pytest.approx((4 + 4 * (rank.index // 2)) ** 0.5)
    dist.destroy_process_group(data)


@on_ranks(4)
def test_groups_that_cannot_be_axes(rank):
    mesh = mesh_on(rank.device.type)
    for given, message in [
        ({"data": mesh}, "one dimension of a mesh"),
        ({"data": None}, "data must be a process group"),
        ({"data": dist.group.WORLD, "tensor": mesh["dp"]}, "data and tensor groups both have"),
        ({"data": dist.group.WORLD, "expert": mesh["dp"]}, "both expert and expert_data"),
    ]:
        with pytest.raises(ValueError, match=message):
            gradbuf.ParallelGroups(**given)


@on_ranks(4)
def test_a_whole_model_on_the_data_group_of_a_split_one(rank):
    mesh = mesh_on(rank.device.type)
    groups = gradbuf.ParallelGroups(data=mesh["dp"], tensor=mesh["other"])
    whole = wrap(halves(rank), parallel_groups=gradbuf.ParallelGroups(data=mesh["dp"]))
    split = wrap(module := halves(rank), process_group=groups.data)
    with pytest.raises(ValueError, match="other tensor or pipeline groups"):
        fused([*whole.parameters(), *split.parameters()])
    optimizer = fused(split.parameters())
    backward(module, 3 + rank.index // 2)
    optimizer.step()
    assert float(optimizer.grad_norm) == pytest.approx((4 + 4 * 9 + 4 * 16) ** 0.5)


@on_ranks(4)
def test_a_tensor_group_without_a_marked_parameter_warns(rank):
    mesh = mesh_on(rank.device.type)
    groups = gradbuf.ParallelGroups(data=mesh["dp"], tensor=mesh["other"])
    model = wrap(nn.Linear(1, 1).to(rank.device), parallel_groups=groups)
    with pytest.warns(RuntimeWarning, match="tensor_model_parallel = True"):
        fused(model.parameters())
    model.weight.tensor_model_parallel = False
    fused(model.parameters())
