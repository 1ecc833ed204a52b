"""Ways of saving and loading, together with features that were built apart from them."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.oracle import Stack, wrap
from support.placed_model import mesh_of
from support.ranks import on_ranks
from support.stepping import assert_identical, fused, snapshot, train
from torch import nn
from torch.distributed.checkpoint import state_dict as tools
from torch.distributed.tensor import Shard, distribute_tensor

import gradbuf
from gradbuf import load_checkpoint, save_checkpoint
from gradbuf.integrations import _saving
from gradbuf.optim import DynamicLossScale, MixedPrecisionOptimizer


def dcp_save(folder, model, optimizer, **options):
    options = tools.StateDictOptions(**options)
    state = tools.get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save(state, checkpoint_id=folder)


def dcp_load(folder, model, optimizer, **options):
    options = tools.StateDictOptions(**options)
    state = tools.get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load(state, checkpoint_id=folder)
    tools.set_optimizer_state_dict(model, optimizer, state, options=options)


def lopsided(shard):
    """The first tensor rank has more of a DTensor, so it cuts the plain parameter elsewhere."""
    mesh = mesh_of(dp=2, tp=2)
    torch.manual_seed(0)
    placed = distribute_tensor(torch.randn(3, 512), mesh["tp"], [Shard(0)], src_data_rank=None)
    module = nn.ParameterList([torch.randn(4096), placed])
    model = gradbuf.DistributedDataParallel(module, device_mesh=mesh["dp"])
    return model, fused(model.parameters(), shard=shard)


def step_on_weights(model, optimizer):
    plain, placed = model.parameters()
    (plain.square().sum() + placed.to_local().square().sum()).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.cpu_only
@on_ranks(4)
def test_dcp_joins_a_replica_that_the_tensor_ranks_have_cut_differently(rank, tmp_path):
    step_on_weights(*(source := lopsided(shard=True)))
    dcp_save(tmp_path, *source)
    stored = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    assert sum(key.startswith("state.0.exp_avg@") for key in stored) == 4
    dcp_load(tmp_path, *(resumed := lopsided(shard=False)))
    assert_identical(resumed[1].full_state_dict()["state"], source[1].full_state_dict()["state"])


@on_ranks(1)
def test_a_flattened_state_keeps_the_loss_scale_if_the_first_group_is_empty(rank, tmp_path):
    def build():
        model = wrap(Stack(1).to(rank.device))
        groups = [{"params": []}, {"params": list(model.parameters())}]
        return model, fused(groups, loss_scale=DynamicLossScale(initial=4, growth_interval=1))

    source, resumed = build(), build()
    train(rank, *source, range(2))
    dcp_save(tmp_path, *source, flatten_optimizer_state_dict=True)
    dcp_load(tmp_path, *resumed, flatten_optimizer_state_dict=True)
    assert resumed[1].scaler.get_scale() == source[1].scaler.get_scale() == 16


@on_ranks(1)
def test_an_optimizers_own_setstate_finds_the_loaded_weights(rank, tmp_path):
    class Anchored(torch.optim.SGD):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.anchors = [param.detach().clone() for param in self.param_groups[0]["params"]]

    source, model = (Stack(1).to(rank.device) for _ in range(2))
    save_checkpoint(tmp_path, source, Anchored(source.parameters()))
    load_checkpoint(tmp_path, model, optimizer := Anchored(model.parameters()))
    assert_identical(optimizer.anchors, list(source.parameters()))


def in_background(folder, model, optimizer):
    return save_checkpoint(folder, model, optimizer, blocking=False)


def into_one_file(folder, model, optimizer):
    with _saving.Save() as save:
        writes = torch.distributed.get_rank() == 0
        save.write(save.state_dict(optimizer), folder / "state" if writes else None)


def from_one_file(folder, model, optimizer):
    optimizer.load_state_dict(_saving.load_mapped(torch.load, folder / "state"))


@pytest.mark.accelerator
@on_ranks(2)
@pytest.mark.parametrize(
    ("save", "load"),
    [(in_background, load_checkpoint), (into_one_file, from_one_file), (dcp_save, dcp_load)],
    ids=["background", "one file", "dcp"],
)
def test_state_that_one_rank_has_offloaded_is_saved_during_a_gather(rank, save, load, tmp_path):
    def build(steps):
        torch.manual_seed(0)
        model = wrap(Stack(2, torch.bfloat16).to(rank.device))
        optimizer = fused(model.parameters(), shard=True, overlap_gather=True)
        train(rank, model, optimizer, range(steps))
        if rank.index:
            optimizer.offload_state()
        return model, optimizer

    save(tmp_path, *(source := build(2)))
    weights = {name: weight.clone() for name, weight in source[0].state_dict().items()}
    train(rank, *source, [2])
    load(tmp_path, *(resumed := build(1)))
    resumed[0].load_state_dict(weights)
    train(rank, *resumed, [2])
    assert_identical(snapshot(*resumed), snapshot(*source))


class Aggregated(torch.optim.Optimizer):
    """It treats each element by itself, and keeps its momenta in a list."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self):
        for param in self.param_groups[0]["params"]:
            momenta = self.state[param].setdefault("momenta", [torch.zeros_like(param)])
            param.data.sub_(momenta[0].mul_(0.9).add_(param.grad), alpha=0.1)


@pytest.mark.cpu_only
@on_ranks(2)
@pytest.mark.parametrize("split", [False, True], ids=["sharded", "DTensor"])
def test_a_ranks_elements_inside_a_list_are_not_taken_for_the_whole(rank, split, tmp_path):
    mesh, weight = mesh_of(dp=2 - split, tp=1 + split), torch.arange(4096.0)
    if split:
        weight = distribute_tensor(weight, mesh["tp"], [Shard(0)], src_data_rank=None)
    model = gradbuf.DistributedDataParallel(nn.ParameterList([weight]), device_mesh=mesh["dp"])
    inner, (weight,) = Aggregated(model.parameters()), model.parameters()
    optimizer = MixedPrecisionOptimizer(inner, shard=not split, elementwise=True)
    (weight.to_local() if split else weight).square().sum().backward()
    optimizer.step()
    with pytest.raises(ValueError, match=r"momenta of parameter 0 .* inside a list"):
        dcp_save(tmp_path, model, optimizer)
    with pytest.raises((ValueError, RuntimeError), match="cannot be joined"):
        optimizer.full_state_dict()
