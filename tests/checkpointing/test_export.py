"""`python -m gradbuf export`, in this process, which has no ranks."""

import argparse
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from support.oracle import Stack, wrap
from support.placed_model import Net as PlacedNet
from support.placed_model import Twins, mesh_of, whole
from support.resumable import build, train
from support.split_model import groups_for, split_model
from support.stepping import assert_identical, fused, masters_of
from torch import nn

import gradbuf
from gradbuf._checkpoint import contents, export

pytestmark = pytest.mark.cpu_only
RELEASED = Path(__file__).parents[1] / "checkpoints" / "format-1"


def run(*words):
    parser = argparse.ArgumentParser()
    export.add_arguments(parser)
    return export.run(parser.parse_args(map(str, words)))


def exported(folder, *options):
    assert run(folder, folder / "out/model.safetensors", *options) == 0
    return safetensors.torch.load((folder / "out/model.safetensors").read_bytes())


def save_with_expectations(rank, folder, model, optimizer):
    gradbuf.save_checkpoint(folder, model, optimizer)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    masters = dict(zip(map(id, params), masters_of(optimizer), strict=True))
    state = model.module.state_dict(keep_vars=True)
    weights = {name: whole(value).clone() for name, value in state.items()}
    stepped = {n: masters[id(v)] for n, v in state.items() if id(v) in masters and v.numel()}
    torch.save((weights, weights | stepped), folder / f"expected{rank.index}.pt")


def awkward(rank, folder):
    model, optimizer = build(rank)
    train(rank, model, optimizer, range(2))
    save_with_expectations(rank, folder, model, optimizer)


def from_before_ties_were_recorded(rank, folder):
    with mock.patch.object(contents.Contents, "_ties", return_value=None):
        awkward(rank, folder)


def step(model, optimizer):
    sum(param.float().sin().sum() for param in model.parameters()).backward()
    optimizer.step()


def held_whole(rank, folder):
    model = wrap(nn.Sequential(*[nn.Linear(16, 16, bias=False) for _ in range(4)]).bfloat16())
    inner = torch.optim.Muon(model.parameters())
    optimizer = gradbuf.optim.MixedPrecisionOptimizer(inner, shard=True)
    step(model, optimizer)
    save_with_expectations(rank, folder, model, optimizer)


def placed(rank, folder):
    twins = Twins(mesh_of(dp=2, tp=2), "sharded", PlacedNet().bfloat16())
    twins.model(torch.randn(2, 4, 6).bfloat16()).square().sum().backward()
    twins.optimizer.step()
    save_with_expectations(rank, folder, twins.model, twins.optimizer)


def stages(rank, folder):
    groups = groups_for(pipeline=2)
    torch.manual_seed(stage := groups.pipeline.rank())
    module = nn.ModuleDict({f"layer{stage}": nn.Linear(20, 20, dtype=torch.bfloat16)})
    module.on_both = nn.Buffer(torch.arange(3))
    model = wrap(module, parallel_groups=groups)
    optimizer = fused(model.parameters(), shard=True)
    step(model, optimizer)
    save_with_expectations(rank, folder, model, optimizer)


@pytest.mark.parametrize(
    ("world", "save"),
    [(2, awkward), (2, from_before_ties_were_recorded), (2, held_whole), (4, placed), (4, stages)],
)
def test_the_file_has_the_whole_model(pools, world, save, tmp_path):
    pools.run(world, save, folder=tmp_path)
    # Of buffers that differ, the first rank's count.
    by_rank = [torch.load(tmp_path / f"expected{rank}.pt") for rank in reversed(range(world))]
    for options, parts in zip([[], ["--masters"]], zip(*by_rank, strict=True), strict=True):
        expected = {name: value for part in parts for name, value in part.items()}
        assert_identical(exported(tmp_path, *options), expected)


def test_format_1(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    masters = {"matrix": torch.full((3, 60), -2 - 2**-11), "bias": torch.full((2,), -2 - 2**-11)}
    assert_identical(exported(folder, "--masters"), masters)
    assert_identical(exported(folder), masters | {"matrix": masters["matrix"].bfloat16()})
    (tmp_path / "ordinary").touch()
    assert (folder / "out/model.safetensors").stat().st_mode == (
        tmp_path / "ordinary"
    ).stat().st_mode


def save_the_unjoinable(rank, folder):
    for axis in ("tensor", "pipeline", "expert"):
        gradbuf.save_checkpoint(folder / axis, split_model(rank, groups_for(**{axis: 2})))
    model = wrap(Stack(1, torch.bfloat16), ignored_params=["layers.0.bias"])
    gradbuf.save_checkpoint(folder / "alone", model)
    stock = torch.optim.AdamW(model.module.layers[0].parameters())
    gradbuf.save_checkpoint(folder / "stock", model, stock)
    model.layers[0].bias.data.fill_(rank.index)
    gradbuf.save_checkpoint(folder / "own", model)


def test_a_failed_export_says_why_and_leaves_the_file(pools, tmp_path, capsys):
    pools.run(2, save_the_unjoinable, folder=tmp_path)
    os.truncate(next(shutil.copytree(RELEASED, tmp_path / "cut").rglob("*.distcp")), 9)
    (tmp_path / "out").mkdir()
    file = tmp_path / "out/model.safetensors"
    file.write_text("earlier")

    def fails(message, *words):
        assert run(*words) == 1 and message in capsys.readouterr().err
        assert list(file.parent.iterdir()) == [file] and file.read_text() == "earlier"

    fails("split by hand over 2 tensor ranks", tmp_path / "tensor", file)
    fails("'model/pipeline1/replicated' differ", tmp_path / "pipeline", file)
    fails("would both be 'expert'", tmp_path / "expert", file)
    fails("'layers.0.bias' differs between the ranks", tmp_path / "own", file)
    fails("saved without an optimizer", tmp_path / "alone", file, "--masters")
    fails("no fp32 master of 'layers.0.weight'", tmp_path / "stock", file, "--masters")
    fails("truncated", tmp_path / "cut", file)
    fails("there is no checkpoint", tmp_path / "nowhere", file)
    fails("ends in .safetensors", tmp_path / "alone", tmp_path / "alone/gradbuf.json")

    def half_written(_, path, **__):
        path.write_text("half")
        raise OSError("No space")

    with mock.patch.object(safetensors.torch, "save_file", half_written):
        fails("No space. Nothing was exported.", tmp_path / "alone", file)


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"calls": 1}


def test_what_is_no_tensor_is_named(tmp_path, capsys):
    gradbuf.save_checkpoint(tmp_path, WithExtraState(2, 2))
    assert exported(tmp_path).keys() == {"weight", "bias"}
    assert "'_extra_state'" in capsys.readouterr().err
