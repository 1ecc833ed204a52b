"""A model with DTensor parameters resumes at any tensor size, as the unsplit one would go on."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.placed_model import Net, Twins, mesh_of, whole
from support.ranks import on_ranks
from torch.distributed.checkpoint import state_dict as tools
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import gradbuf
from gradbuf._torch import c10d

pytestmark = pytest.mark.cpu_only

SIZES = {1: {"dp": 4}, 2: {"dp": 2, "tp": 2}, 4: {"dp": 1, "tp": 4}}


def trained(tensor, mode, steps=2):
    run = Twins(mesh_of(**SIZES[tensor]), mode)
    run.train(steps)
    return run


def successor(run, tensor, mode):
    """Its model and optimizer are new, and its twin is the one that has been trained."""
    resumed = Twins(mesh_of(**SIZES[tensor]), mode)
    resumed.twin, resumed.twins_optimizer = run.twin, run.twins_optimizer
    return resumed


@on_ranks(4)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, "sharded"), (4, "ours")),
        ((4, "stock"), (2, "shard_grads")),
        ((2, "shard_grads"), (1, "stock")),
        ((1, "sharded"), (2, "mixed sharded")),
        ((2, "mixed"), (4, "stock")),
    ],
    ids=str,
)
def test_the_tensor_size_may_change(rank, tmp_path, before, after):
    run = trained(*before)
    gradbuf.save_checkpoint(tmp_path, run.model, run.optimizer, extra=rank.index)
    resumed = successor(run, *after)
    assert gradbuf.load_checkpoint(tmp_path, resumed.model, resumed.optimizer) == rank.index
    resumed.assert_same_weights()
    resumed.train()


@on_ranks(4)
def test_bf16_resumes_bit_for_bit_and_opens_in_one_process(rank, tmp_path):
    def build():
        run = Twins(mesh_of(dp=2, tp=2), "shard_grads", Net().bfloat16())
        return run.model, run.optimizer

    def train(model, optimizer):
        for step in range(2):
            model(
                torch.randn(
                    2, 4, 6, generator=torch.Generator().manual_seed(step + rank.index // 2)
                ).bfloat16()
            ).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [whole(param).clone() for param in model.parameters()]

    first, second, unsplit = build(), build(), Net().bfloat16()
    saved = train(*first)
    gradbuf.save_checkpoint(tmp_path, *first)
    gradbuf.load_checkpoint(tmp_path, *second)
    torch.testing.assert_close(train(*second), train(*first), rtol=0, atol=0)
    alone = mesh_of(dp=1, tp=4).get_group("dp")
    gradbuf.load_checkpoint(tmp_path, unsplit, process_group=alone)
    torch.testing.assert_close(list(unsplit.parameters()), saved, rtol=0, atol=0)


@on_ranks(4)
@pytest.mark.parametrize("mode", ["stock", "sharded"])
def test_a_failed_load_changes_nothing(rank, tmp_path, mode):
    run = trained(2, mode, steps=1)
    gradbuf.save_checkpoint(tmp_path, run.model, run.optimizer)
    run.train(1)
    hook = run.optimizer.register_load_state_dict_post_hook(lambda _: 1 / rank.index)
    with pytest.raises(RuntimeError, match="Nothing was loaded"):
        gradbuf.load_checkpoint(tmp_path, run.model, run.optimizer)
    hook.remove()
    run.train(1)


@on_ranks(4)
@pytest.mark.parametrize("mode", ["ours", "mixed sharded"])
def test_the_optimizers_own_state_dicts(rank, mode):
    run = trained(2, mode)
    full = run.optimizer.full_state_dict()
    torch.testing.assert_close(full["state"], run.twins_optimizer.state_dict()["state"])
    own = copy.deepcopy(run.optimizer.state_dict())
    for tensor, saved in ((2, own), (4, full)):
        resumed = successor(run, tensor, mode)
        resumed.optimizer.load_state_dict(saved)
        torch.testing.assert_close(resumed.optimizer.full_state_dict()["state"], full["state"])
    with pytest.raises(ValueError, match=r"not split as|another tensor rank"):
        resumed.optimizer.load_state_dict({**own, "state": {4: own["state"][4]}})


@on_ranks(4)
@pytest.mark.parametrize("mode", ["ours", "sharded"])
def test_torchs_tools_keep_the_tensor_ranks_apart(rank, tmp_path, mode):
    def state_of(run):
        state = tools.get_optimizer_state_dict(run.model, run.optimizer)
        # torch stores a DTensor's shard as one box, which a strided one is not.
        return {name: own for name, own in state["state"].items() if "strided" not in name}

    run, other = trained(2, mode), trained(2, mode, steps=1)
    saved, loaded = state_of(run), state_of(other)
    dcp.save(saved, checkpoint_id=tmp_path)
    dist.barrier()
    dcp.load(loaded, checkpoint_id=tmp_path)
    for name, state in saved.items():
        for key, value in state.items():
            assert torch.equal(whole(loaded[name][key]), whole(value))


@on_ranks(4)
def test_meshes_of_two_dimensions_beside_a_parameter_that_is_split_by_hand(rank, tmp_path):
    mesh, square = mesh_of(dp=1, tp=4), mesh_of(dp=2, tp=2)
    layouts = {
        "columns": (mesh["tp"], [Shard(1)]),
        "twice": (square, [Shard(0), Replicate()]),
        "nested": (square, [Shard(0), Shard(0)]),
    }

    def build(seed):
        placed = {name: distribute_tensor(torch.randn(7, 3), *at) for name, at in layouts.items()}
        net = torch.nn.ParameterDict(placed | {"by_hand": rank.randn(3, seed=seed)})
        net["by_hand"].tensor_model_parallel = True
        model = gradbuf.DistributedDataParallel(net, device_mesh=mesh["dp"])
        return model, gradbuf.optim.AdamW(net.parameters(), shard=True)

    (model, optimizer), resumed = build(0), build(1)
    net = model.module
    (sum(net[name].full_tensor().sum() for name in layouts) + net["by_hand"].sum()).backward()
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, torch.tensor(3 * 21 + 4 * 3.0).sqrt())
    gradbuf.save_checkpoint(tmp_path, model, optimizer)
    gradbuf.load_checkpoint(tmp_path, *resumed)
    for ours, theirs in zip(resumed[0].parameters(), model.parameters(), strict=True):
        assert torch.equal(whole(ours), whole(theirs))
    with pytest.raises(RuntimeError, match="saved with tensor=4"):
        gradbuf.load_checkpoint(tmp_path, Twins(square, "stock").model)


@on_ranks(4)
def test_a_dtensor_that_differs_between_replicas_is_refused(rank, tmp_path):
    run = Twins(mesh_of(dp=2, tp=2), "stock", ignored_params=["up.weight"])
    gradbuf.save_checkpoint(tmp_path, run.model)
    with torch.no_grad():
        run.model.up.weight.add_(run.data.get_local_rank())
    with pytest.raises(RuntimeError, match=r"'up\.weight' is a DTensor that may differ"):
        gradbuf.save_checkpoint(tmp_path, run.model)


class Experts(torch.nn.Module):
    """Each tensor rank runs the rows that it has, if they got a token."""

    def __init__(self, mesh, statistic=0.0):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))
        rows = distribute_tensor(torch.ones(4, 3), mesh, [Shard(0)], src_data_rank=None)
        self.weight = torch.nn.Parameter(rows)
        self.statistics = torch.nn.Buffer(torch.full((2,), float(statistic)))

    def forward(self, has_tokens):
        return self.scale * 2 + (self.weight.to_local().square().sum() if has_tokens else 0)


def wrapped(data, tensor, statistic=0.0):
    groups = gradbuf.ParallelGroups(data=data, tensor=tensor)
    return gradbuf.DistributedDataParallel(Experts(tensor, statistic), parallel_groups=groups)


@on_ranks(4)
def test_what_differs_between_tensor_ranks_returns_to_its_own(rank, tmp_path):
    mesh, wide = mesh_of(dp=2, tp=2), mesh_of(dp=1, tp=4)
    own = mesh["tp"].get_local_rank()
    gradbuf.save_checkpoint(tmp_path, wrapped(mesh["dp"], mesh["tp"], 10 + own), extra=own)
    fewer = wrapped(wide["dp"], mesh["tp"], -1)
    assert gradbuf.load_checkpoint(tmp_path, fewer, process_group=mesh["tp"].get_group()) == own
    assert fewer.statistics.tolist() == [10 + own] * 2

    transposed = wrapped(mesh["tp"], mesh["dp"], -1)
    assert gradbuf.load_checkpoint(tmp_path, transposed) == mesh["dp"].get_local_rank()
    assert transposed.statistics.tolist() == [10 + mesh["dp"].get_local_rank()] * 2

    wider = wrapped(wide["dp"], wide["tp"], -1)
    with pytest.raises(RuntimeError, match="'statistics' differs between the tensor ranks"):
        gradbuf.load_checkpoint(tmp_path, wider)
    with pytest.warns(RuntimeWarning, match="different on each tensor rank: 'statistics'"):
        gradbuf.load_checkpoint(tmp_path, wider, strict=False)
    assert wider.statistics.tolist() == [-1] * 2


@on_ranks(4)
@pytest.mark.parametrize("idle_steps", [1, 3])
@pytest.mark.parametrize("kind", ["stock", "ours", "sharded"])
def test_a_part_that_had_no_gradient_resumes(rank, tmp_path, kind, idle_steps):
    def build(data, tensor):
        model = wrapped(data, tensor)
        if kind == "stock":
            return model, torch.optim.AdamW(model.parameters(), foreach=False)
        return model, gradbuf.optim.AdamW(model.parameters(), shard=kind == "sharded")

    def step(model, optimizer, has_tokens=True):
        model(has_tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    mesh, wide = mesh_of(dp=2, tp=2), mesh_of(dp=1, tp=4)
    run = build(mesh["dp"], mesh["tp"])
    for number in range(3):
        step(*run, mesh["tp"].get_local_rank() == 1 or number >= idle_steps)
    gradbuf.save_checkpoint(tmp_path, *run)
    if kind != "stock":
        with pytest.raises(RuntimeError, match=r"tensor ranks' parts .* step 3 for 'weight'"):
            run[1].full_state_dict()
    with pytest.raises(RuntimeError, match="parts of 'weight' had taken different numbers"):
        gradbuf.load_checkpoint(tmp_path, *build(wide["dp"], wide["tp"]))

    resumed = build(wide["dp"], mesh["tp"])
    gradbuf.load_checkpoint(tmp_path, *resumed, process_group=mesh["tp"].get_group())
    step(*run)
    step(*resumed)
    assert torch.equal(resumed[0].weight.to_local(), run[0].weight.to_local())


@on_ranks(4)
def test_full_state_dict_on_one_rank_names_the_mistake(rank):
    run = Twins(mesh_of(dp=2, tp=2), "ours")
    run.train(1)
    if rank.index == 0:
        with mock.patch.object(c10d, "timeout", return_value=1.0):
            with pytest.raises(RuntimeError, match="save the optimizer's state"):
                run.optimizer.full_state_dict()
    dist.barrier()
    assert run.optimizer.full_state_dict()["state"]
