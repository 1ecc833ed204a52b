"""save_checkpoint() and load_checkpoint()."""

import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.oracle import Stack, batch, loss_of, wrap
from support.ranks import on_ranks
from support.resumable import build, on_cpu, pass_on, refuses, train
from support.split_model import groups_for, split_model
from support.stepping import (
    LR,
    assert_identical,
    both_optimizers,
    fused,
    sharded_or_not,
    snapshot,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._pytree import tree_map_only

import gradbuf
from gradbuf import ParallelGroups, load_checkpoint, save_checkpoint
from gradbuf._checkpoint import storage

RELEASED = Path(__file__).parents[1] / "checkpoints"


def generator_of(rank):
    return torch if rank.device.type == "cpu" else torch.get_device_module(rank.device)


@on_ranks(1, 3)
@both_optimizers
@sharded_or_not
def test_resume_is_bit_exact(rank, kind, shard, tmp_path):
    results = []
    for resumed in (False, True):
        # Unsynced statistics and the generators differ by rank.
        model, optimizer = build(rank, kind, shard, seed=resumed, broadcast_buffers=False)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        if resumed:
            extra = load_checkpoint(tmp_path, model, optimizer)
            scheduler.load_state_dict(extra["scheduler"])
            generator_of(rank).set_rng_state(extra["generator"])
        else:
            torch.manual_seed(rank.index)
            train(rank, model, optimizer, range(3))
            scheduler.step()
            extra = {
                "scheduler": scheduler.state_dict(),
                "generator": generator_of(rank).get_rng_state(),
            }
            save_checkpoint(tmp_path, model, optimizer, extra=extra)
        for step in range(3, 6):
            train(rank, model, optimizer, [step])
            scheduler.step()
        results.append((snapshot(model, optimizer), optimizer.scaler.get_scale()))
    assert_identical(*results)


def test_2_to_3_to_1_ranks_keeps_every_bit(pools, tmp_path):
    states, source = [], None
    for number, (world, options) in enumerate(
        [
            (2, {}),
            (3, {"bucket_cap_mb": 1}),
            (1, {"shard": False}),
            (4, {"kind": "mixed", "bucket_cap_mb": 0.0001}),
            (2, {"shard": False}),
        ]
    ):
        target = tmp_path / str(number)
        states += pools.run(world, pass_on, source=source, target=target, **options)
        source = target
    assert len(states[0][0][1]) == 12 and all(state == states[0] for state in states)


@on_ranks(4)
def test_no_rank_handles_more_than_its_share_of_the_state(rank, tmp_path):
    def wide():
        return nn.Linear(64, 512, bias=False, dtype=torch.bfloat16)

    model, optimizer = build(rank, module=wide)
    optimizer.scale_loss(model.weight.sum()).backward()
    optimizer.step()
    with (
        mock.patch.object(storage, "Writer", wraps=storage.Writer) as write,
        mock.patch.object(storage, "_LoadPlanner", wraps=storage._LoadPlanner) as read,
    ):
        save_checkpoint(tmp_path, model, optimizer)
        load_checkpoint(tmp_path, model, optimizer)
    filled = {key: part for call in read.call_args_list for key, part in call.args[0].items()}
    for parts in (write.call_args.args[1], filled):
        sizes = [part.tensor.numel() for key, part in parts.items() if key.startswith("optimizer/")]
        assert sizes == [64 * 512 // 4] * 3
    # Nor is anything stored twice: 14 bytes a parameter, and a little for each piece.
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.distcp")) < 15.5 * 64 * 512


@on_ranks(2)
def test_a_run_moves_to_torch_and_back(rank, tmp_path):
    model, optimizer = build(rank, module=Stack)
    train(rank, model, optimizer, range(3))
    save_checkpoint(tmp_path, model, optimizer)
    plain = torch.compile(Stack().to(rank.device), backend="eager")
    theirs = torch.optim.AdamW(plain.parameters(), lr=99)
    load_checkpoint(tmp_path, plain, theirs)
    assert theirs.param_groups[0]["lr"] == LR
    assert_identical(theirs.state_dict()["state"], snapshot(model, optimizer)[1])
    save_checkpoint(tmp_path, plain, theirs)
    again = build(rank, seed=1, module=Stack)
    load_checkpoint(tmp_path, *again)
    assert_identical(snapshot(*again), snapshot(model, optimizer))
    assert len(list(tmp_path.iterdir())) == 2


@on_ranks(2)
def test_several_models_reordered_parameters_and_other_optimizers(rank, tmp_path):
    def make(order):
        models = nn.ModuleDict(
            {name: wrap(Stack(dtype=torch.bfloat16).to(rank.device)) for name in "ab"}
        )
        params = list(models.parameters())
        inners = [
            torch.optim.Muon(params[::2][::order]),
            torch.optim.Adafactor(params[1::2][::order]),
        ]
        return models, gradbuf.optim.MixedPrecisionOptimizer(inners)

    def step(models, optimizer):
        loss_of(models["b"](models["a"](batch(rank)))).backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second = make(1), make(-1)
    step(*first)
    save_checkpoint(tmp_path, *first)
    load_checkpoint(tmp_path, *second)
    step(*first), step(*second)
    assert_identical(second[0].state_dict(), first[0].state_dict())


@on_ranks(2)
def test_state_of_a_parameter_that_is_still_frozen_waits_for_it(rank, tmp_path):
    model, optimizer = build(rank, module=Stack)
    train(rank, model, optimizer, range(2))
    save_checkpoint(tmp_path, model, optimizer)
    module = Stack().to(rank.device)
    module.layers[0].requires_grad_(False)
    twin = wrap(module)
    second = fused(twin.parameters(), shard=True)
    load_checkpoint(tmp_path, twin, second)
    twin.requires_grad_(True)
    optimizer.max_grad_norm = None
    for pair in ((model, optimizer), (twin, second)):
        torch.manual_seed(0)
        train(rank, *pair, [2])
    assert_identical(snapshot(twin, second), snapshot(model, optimizer))


def pass_on_split(rank, sizes, source, target):
    groups = groups_for(**sizes)
    model = split_model(rank, groups)
    optimizer = fused(model.parameters(), shard=True)
    if source is None:
        model(groups.data.rank(), 0).backward()
        optimizer.step()
    else:
        load_checkpoint(source, model, optimizer)
    save_checkpoint(target, model.module, optimizer)
    return repr((model.identities, on_cpu(snapshot(model, optimizer))))


@pytest.mark.parametrize("axis", ["tensor", "pipeline", "expert"])
def test_a_split_model_loads_at_another_data_size(pools, axis, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    saved = pools.run(4, pass_on_split, sizes={axis: 2}, source=None, target=first)
    halved = pools.run(2, pass_on_split, sizes={axis: 2}, source=first, target=second)
    assert len(set(saved)) == 2 and set(halved) == set(saved)
    assert pools.run(4, pass_on_split, sizes={axis: 2}, source=second, target=first) == saved
    pools.run(2, refuses, folder=first, message=f"saved with {axis}=2, and this run has {axis}=1")


def with_own_bias(rank, folder):
    model = wrap(Stack().to(rank.device), ignored_params=["layers.0.bias"])
    model.layers[0].bias.data.fill_(rank.index)
    save_checkpoint(folder, model)
    model.layers[0].bias.data.fill_(9)
    load_checkpoint(folder, model)
    assert (model.layers[0].bias == rank.index).all()


def test_a_parameter_that_differs_by_rank_needs_the_same_ranks(pools, tmp_path):
    pools.run(2, with_own_bias, folder=tmp_path)
    pools.run(1, refuses, folder=tmp_path, message="'layers.0.bias' differs between the 2 ranks")


@on_ranks(4)
def test_models_on_groups_of_the_users_own(rank, tmp_path):
    half = groups_for(expert=2).expert
    runs = []
    for seed in (rank.index // 2, 9):
        whole, _ = build(rank, shard=False, seed=seed, module=Stack)
        own, optimizer = build(
            rank, seed=seed, module=Stack, parallel_groups=ParallelGroups(data=half)
        )
        train(rank, own, optimizer, [seed])
        runs.append((nn.ModuleDict({"whole": whole, "own": own}), optimizer))
    save_checkpoint(tmp_path, *runs[0])
    load_checkpoint(tmp_path, *runs[1])
    assert_identical(snapshot(*runs[1]), snapshot(*runs[0]))
    apart = tmp_path / f"half{rank.index // 2}"
    save_checkpoint(apart, own, optimizer, extra=rank.index, process_group=half)
    assert load_checkpoint(apart, own, optimizer, process_group=half) == rank.index
    with pytest.raises(RuntimeError, match="process_group lacks some"):
        save_checkpoint(apart, own, optimizer, process_group=groups_for(expert=2).expert_data)


@on_ranks(2)
def test_an_unpickled_wrapper_saves_with_all_ranks(rank, tmp_path):
    model = pickle.loads(pickle.dumps(wrap(Stack().to(rank.device))))
    save_checkpoint(tmp_path, model, extra=rank.index)
    assert load_checkpoint(tmp_path, model) == rank.index


@on_ranks(1)
@pytest.mark.parametrize("way", ["checkpoint", "state_dict", "torch's own"])
def test_state_comes_back_in_the_parameters_memory_order(rank, way, tmp_path):
    def make():
        model = wrap(
            nn.Conv2d(3, 4, 3, bias=False).to(rank.device, memory_format=torch.channels_last)
        )
        inner = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
        return model, inner if way == "torch's own" else gradbuf.optim.MixedPrecisionOptimizer(
            inner
        )

    def step(model, optimizer):
        model.weight.backward(rank.randn(4, 3, 3, 3))
        optimizer.step(), optimizer.zero_grad()

    first, second = make(), make()
    step(*first)
    save_checkpoint(tmp_path, *first)
    load_checkpoint(tmp_path, *second)
    if way == "state_dict":
        saved = tree_map_only(torch.Tensor, torch.Tensor.contiguous, first[1].state_dict())
        second[1].load_state_dict(saved)
    step(*first), step(*second)
    assert_identical(second[0].weight, first[0].weight)


class Particular(nn.Linear):
    """Has a version, extra state, and a buffer that takes whatever size is loaded."""

    def __init__(self, size, version):
        super().__init__(2, 2)
        self._version, self.state, self.refuses = version, {"size": size}, None
        self.seen = nn.Buffer(torch.ones(size))

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        if state == self.refuses:
            raise ValueError("not this one")
        self.state = state

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata["version"]
        self.seen.resize_(state[f"{prefix}seen"].shape)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@on_ranks(2)
def test_modules_with_their_own_ways_of_loading(rank, tmp_path):
    source = wrap(nn.Sequential(Particular(3, version=1)).to(rank.device))
    save_checkpoint(tmp_path, source, fused(source.parameters()))
    layer = Particular(0, version=2)
    target = wrap(nn.Sequential(checkpoint_wrapper(layer)).to(rank.device))
    optimizer, before = fused(target.parameters()), layer.weight.clone()
    layer.refuses = {"size": 3} if rank.index else None
    with pytest.raises(RuntimeError, match=r"not this one.*Nothing was loaded"):
        load_checkpoint(tmp_path, target, optimizer)
    assert torch.equal(layer.weight, before) and layer.state == {"size": 0}
    layer.refuses = None
    load_checkpoint(tmp_path, target, optimizer)
    assert (layer.loaded_version, layer.state, layer.seen.numel()) == (1, {"size": 3}, 3)


def released_run(rank):
    """What tests/checkpoints holds, after two steps on two ranks. Every number in it is exact."""
    module = nn.ParameterDict(
        {"matrix": torch.zeros(3, 60, dtype=torch.bfloat16), "bias": torch.zeros(2)}
    )
    model = wrap(module.to(rank.device), bucket_cap_mb=1)
    options = {"betas": (0, 0), "eps": 0, "weight_decay": 0, "loss_scale": "dynamic", "shard": True}
    return model, gradbuf.optim.AdamW(model.parameters(), lr=1 + 2**-12, **options)


def slopes(param):
    return torch.arange(1.0, param.numel() + 1, device=param.device).view_as(param)


@on_ranks(1, 3)
def test_format_1_still_opens(rank):
    model, optimizer = released_run(rank)
    optimizer.param_groups[0]["lr"] = 0
    assert load_checkpoint(RELEASED / "format-1", model, optimizer) == {"epoch": 7}
    assert optimizer.param_groups[0]["lr"] == 1 + 2**-12
    assert optimizer._gradients.scale.saved() == {"scale": 2**16, "clean_steps": 2, "credits": 2}
    state = optimizer.full_state_dict()["state"]
    for index, param in enumerate(model.parameters()):
        slope = slopes(param).cpu()
        master = torch.full_like(slope, -2 - 2**-11)
        expected = {"step": torch.tensor(2.0), "exp_avg": slope, "exp_avg_sq": slope.square()}
        assert_identical(
            state[index], expected | ({} if param.dim() == 1 else {"master_weight": master})
        )
        assert torch.equal(param.cpu(), master.to(param.dtype))


@pytest.mark.cpu_only
@on_ranks(1)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_frozen_float8_weight_keeps_its_bits(rank, dtype, tmp_path):
    def make(bits):
        module = Stack(1)
        module.base = nn.Parameter(bits.view(16, 16).view(dtype).t(), requires_grad=False)
        model = wrap(module)
        return model, fused(model.parameters(), shard=True)

    bits = torch.arange(256, dtype=torch.uint8)
    save_checkpoint(tmp_path, *make(bits.clone()))
    model, optimizer = make(torch.zeros_like(bits))
    load_checkpoint(tmp_path, model, optimizer)
    assert torch.equal(model.module.base.t().view(torch.uint8).flatten(), bits)
