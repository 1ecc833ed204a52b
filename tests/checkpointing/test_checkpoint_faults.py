"""Checkpoints that are damaged or do not fit, and saves that fail."""

import codecs
import contextlib
import copy
import json
import os
import shutil
import uuid
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.oracle import Stack, wrap
from support.ranks import on_ranks
from support.resumable import Net, build, pass_on, refuses, train
from support.scripts import outcome, ranks_running
from support.stepping import (
    assert_identical,
    fused,
    mixed,
    snapshot,
)
from torch import nn

from gradbuf import load_checkpoint, save_checkpoint
from gradbuf._checkpoint import folder as folders
from gradbuf._checkpoint import storage


def edit_manifest(folder, **changes):
    file = folder / "gradbuf.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit(pattern, change):
    def damage(folder):
        (file,) = folder.rglob(pattern)
        file.write_bytes(change(file.read_bytes()))

    return damage


DAMAGE = [
    (edit("__1_0.distcp", lambda data: data[:-100]), "__1_0.distcp is truncated"),
    (edit(".metadata", lambda data: data[:10]), ".metadata is truncated"),
    (
        edit("__0_0.distcp", lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:]),
        "checksum",
    ),
    (edit("gradbuf.json", lambda data: data[:50]), "gradbuf.json is damaged"),
    (lambda folder: next(folder.rglob("__1_0.distcp")).unlink(), "__1_0.distcp is missing"),
    (lambda folder: edit_manifest(folder, version=2, novelty=1), "format version 2.*Upgrade"),
    (shutil.rmtree, "there is no checkpoint"),
]


def test_a_damaged_or_newer_checkpoint_changes_nothing(pools, tmp_path):
    pools.run(2, pass_on, source=None, target=tmp_path / "whole")
    for number, (damage, message) in enumerate(DAMAGE):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        damage(folder)
        pools.run(2, refuses, folder=folder, message=message)


def changed(change):
    def make():
        module = Net()
        change(module)
        return module

    return make


@on_ranks(2)
def test_a_checkpoint_of_something_else_changes_nothing(rank, tmp_path):
    pass_on(rank, None, tmp_path)
    for change, message in [
        (
            lambda net: setattr(net, "extra", nn.Linear(2, 2)),
            "the model has 'extra.bias' and 1 more",
        ),
        (lambda net: delattr(net, "unused"), "the checkpoint has 'unused', which the model lacks"),
        (
            lambda net: setattr(net, "unused", nn.Parameter(torch.zeros(4))),
            r"'unused' is .* \(3,\)",
        ),
        (
            lambda net: setattr(net.norm, "num_batches_tracked", torch.tensor(0.0)),
            "'norm.num_batches_tracked' is torch.int64",
        ),
    ]:
        refuses(rank, tmp_path, message, module=changed(change))
    model, _ = build(rank, shard=False)
    before, params = snapshot(model, _)[0], list(model.parameters())
    for optimizer, message in [
        (mixed(params, torch.optim.SGD), "state of AdamW for group 0, and the optimizer is SGD"),
        (fused(params[1:]), "which the optimizer lacks"),
        (
            fused([{"params": params[:1]}, {"params": params[1:]}]),
            r"has 1 group\(s\), and this one 2",
        ),
    ]:
        with pytest.raises(RuntimeError, match=message):
            load_checkpoint(tmp_path, model, optimizer)
    assert_identical(model.state_dict(), before)


@on_ranks(2)
def test_a_save_that_fails_on_one_rank_keeps_the_last_checkpoint(rank, tmp_path):
    pass_on(rank, None, tmp_path)
    model, optimizer = build(rank)
    with pytest.raises(RuntimeError, match=r"extra could not be loaded again.*was not saved"):
        save_checkpoint(tmp_path, model, optimizer, extra=Stack(1) if rank.index else None)
    full = mock.Mock(side_effect=OSError("No space left"), wraps=None)
    target = "resolve_data" if rank.index else "unused"
    with mock.patch.object(storage._SavePlanner, target, full, create=True):
        with pytest.raises(RuntimeError, match=r"rank 1 could not write.*No space left"):
            save_checkpoint(tmp_path, model, optimizer)
    with pytest.raises(RuntimeError, match="one shared folder"):
        save_checkpoint(tmp_path / "elsewhere" if rank.index else tmp_path, model, optimizer)
    dist.barrier()
    assert load_checkpoint(tmp_path, model, optimizer) == rank.index
    assert len(list(tmp_path.iterdir())) == 2


KILLED_SAVE = """
    from gradbuf._checkpoint import storage
    optimizer = gradbuf.optim.AdamW(model.parameters(), shard=True)
    optimizer.step()
    gradbuf.save_checkpoint({folder!r}, model, optimizer, extra="first")
    calls = iter(range({calls}))
    original = {victim}

    def dying(*arguments):
        if next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    {victim} = dying
    gradbuf.save_checkpoint({folder!r}, model, optimizer, extra="second")
"""


def load_and_save(rank, folder):
    model = wrap(nn.Sequential(*[nn.Linear(8, 8) for _ in range(4)]))
    optimizer = fused(model.parameters())
    extra = load_checkpoint(folder, model, optimizer)
    save_checkpoint(folder, model, optimizer)
    return extra, len(optimizer.state)


@pytest.mark.cpu_only
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("victim", "calls"), [("storage._SavePlanner.resolve_data", 9), ("os.replace", 0)]
)
def test_a_killed_save_leaves_the_previous_checkpoint(pools, victim, calls, tmp_path):
    folder = tmp_path / "run"
    script = KILLED_SAVE.format(folder=str(folder), victim=victim, calls=calls)
    with ranks_running(script, 1, tmp_path) as (process,):
        code, output = outcome(process)
    assert code == -9, output
    assert len(list(folder.glob("data-*"))) == 2
    assert pools.run(1, load_and_save, folder=folder) == [("first", 8)]
    assert len(list(folder.glob("data-*"))) == 1


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.cpu_only
@on_ranks(2)
@pytest.mark.parametrize("victim", ["resolve_data", "describe_files", "replace"])
def test_a_failed_save_leaves_nothing_behind(rank, victim, tmp_path):
    model = wrap(Stack())
    save_checkpoint(tmp_path / "old", model)
    before = tree(tmp_path)
    owner = {"resolve_data": storage._SavePlanner, "describe_files": folders, "replace": os}[victim]
    failing = mock.patch.object(owner, victim, side_effect=OSError("No space left"))
    for target in (tmp_path / "old", tmp_path / "new" / "deeper"):
        with failing if rank.index == (victim != "replace") else contextlib.nullcontext():
            with pytest.raises(RuntimeError, match=r"No space left.*was not saved"):
                save_checkpoint(target, model)
        dist.barrier()
        assert tree(tmp_path) == before


@pytest.mark.cpu_only
@on_ranks(1)
def test_a_save_removes_earlier_data_and_nothing_else(rank, tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / "checkpoints/format-1", tmp_path / "run")
    (released,) = root.glob("data-*")
    shutil.copytree(released, root / f"data-{uuid.uuid4().hex}")
    (root / f"data-{uuid.uuid4().hex}").mkdir()
    theirs = {path: data for path, data in tree(root).items() if released.name not in str(path)}
    del theirs[root / "gradbuf.json"]
    model = wrap(Stack(1))
    save_checkpoint(root, model)
    assert not released.exists()
    first = root / folders.read_manifest(root).data
    (first / "notes.txt").write_text("keep")
    for _ in range(2):
        save_checkpoint(root, model)
    last = folders.read_manifest(root).data
    left = {path: data for path, data in tree(root).items() if last not in str(path)}
    del left[root / "gradbuf.json"]
    assert left == theirs | {first: False, first / "notes.txt": b"keep"}


@pytest.mark.cpu_only
@on_ranks(1)
def test_a_manifest_is_replaced_and_another_file_of_its_name_is_not(rank, tmp_path):
    model, file = wrap(Stack(1)), tmp_path / "gradbuf.json"
    save_checkpoint(tmp_path, model, extra=1)
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert load_checkpoint(tmp_path, model) == 1
    save_checkpoint(tmp_path, model)
    file.write_bytes(file.read_bytes()[:50])
    save_checkpoint(tmp_path, model)
    assert len(list(tmp_path.iterdir())) == 2
    file.write_text('{"bucket_cap_mb": 25}')
    before = tree(tmp_path)
    with pytest.raises(RuntimeError, match="not a checkpoint's manifest"):
        save_checkpoint(tmp_path, model)
    assert tree(tmp_path) == before


@pytest.mark.cpu_only
@on_ranks(1)
def test_the_home_folder_and_urls(rank, tmp_path):
    model, before = wrap(Stack(1)), os.getcwd()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, HOME=str(tmp_path / "home")))
        stack.callback(os.chdir, before)
        os.chdir(tmp_path)
        for url in ("unknown://bucket/run", Path("unknown://bucket/run")):
            for call in (save_checkpoint, load_checkpoint):
                with pytest.raises(RuntimeError, match=r"'unknown:/+bucket/run' is a URL"):
                    call(url, model)
        assert not tree(tmp_path)
        save_checkpoint("./~/run", model, extra="in a folder called ~")
        assert load_checkpoint("~/run", model) == "in a folder called ~"
        save_checkpoint("~/run", model, extra="at home")
        assert load_checkpoint(Path("~/run"), model) == "at home"
    assert load_checkpoint(tmp_path / "home/run", model) == "at home"


@pytest.mark.cpu_only
@on_ranks(2)
@pytest.mark.parametrize("call", [save_checkpoint, load_checkpoint])
def test_a_bad_argument_on_one_rank_raises_on_all(rank, call, tmp_path):
    module = Stack(1)
    # It has yet to meet its wrapper, which takes all ranks.
    optimizer = fused(module.parameters())
    good = {"path": tmp_path, "model": wrap(module), "optimizer": optimizer}
    save_checkpoint(**good)
    for bad, kind, message in [
        ({"path": None}, RuntimeError, "not NoneType"),
        ({"model": module.state_dict()}, TypeError, "model must be a torch.nn.Module"),
        ({"optimizer": [optimizer]}, RuntimeError, "optimizer must be one optimizer"),
        ({"process_group": "data"}, ValueError, "must be a process group"),
    ]:
        with pytest.raises(kind if rank.index else RuntimeError, match=f"gradbuf: .*{message}"):
            call(**good | (bad if rank.index else {}))
    other = load_checkpoint if call is save_checkpoint else save_checkpoint
    with pytest.raises(RuntimeError, match=rf"came to call {call.__name__}\(\), but rank 1 to"):
        (other if rank.index else call)(**good)


class LoadsInPlace(torch.optim.AdamW):
    def load_state_dict(self, saved):
        for state in self.state.values():
            state["exp_avg"].zero_()
        super().load_state_dict(saved)


@on_ranks(2)
@pytest.mark.parametrize("kind", ["fused", "mixed", torch.optim.AdamW, LoadsInPlace])
@pytest.mark.parametrize("hook", ["pre", "post"])
def test_a_load_that_fails_in_one_ranks_optimizer_changes_nothing(rank, kind, hook, tmp_path):
    def run(steps):
        if isinstance(kind, str):
            model, optimizer = build(rank, kind, module=Stack)
        else:
            torch.manual_seed(0)
            model = wrap(Stack().to(rank.device))
            optimizer = kind(model.parameters())
            optimizer.scale_loss = lambda loss: loss
        train(rank, model, optimizer, range(steps))
        optimizer.param_groups[0]["lr"] = 0.01 * steps
        return model, optimizer

    def everything(model, optimizer):
        saved = copy.deepcopy(optimizer.state_dict())
        return (model.state_dict(), saved["state"]), saved["param_groups"]

    save_checkpoint(tmp_path, *run(3))
    ours, twin = run(1), run(1)
    if rank.index:
        getattr(ours[1], f"register_load_state_dict_{hook}_hook")(lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match=r"division by zero.*Nothing was loaded"):
        load_checkpoint(tmp_path, *ours)
    for pair in (ours, twin):
        torch.manual_seed(0)
        train(rank, *pair, [1])
    assert_identical(everything(*ours)[0], everything(*twin)[0])
    assert everything(*ours)[1] == everything(*twin)[1]


@on_ranks(2)
def test_one_rank_leaves_out_the_optimizer(rank, tmp_path):
    model, optimizer = build(rank)
    train(rank, model, optimizer, [0])
    save_checkpoint(tmp_path, model, optimizer)
    saved = snapshot(model, optimizer)
    train(rank, model, optimizer, [1])
    for call in (save_checkpoint, load_checkpoint):
        with pytest.raises(RuntimeError, match=r"rank 1 called .* without the optimizer"):
            call(tmp_path, model, None if rank.index else optimizer)
    load_checkpoint(tmp_path, model, optimizer)
    assert_identical(snapshot(model, optimizer), saved)
