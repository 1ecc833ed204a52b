"""Checkpoints that are damaged or do not fit, and saves that fail."""

import json
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.oracle import Stack, wrap
from support.ranks import on_ranks
from support.resumable import Net, build, pass_on, refuses
from support.scripts import outcome, ranks_running
from support.stepping import (
    assert_identical,
    fused,
    mixed,
    snapshot,
)
from torch import nn

from gradbuf import load_checkpoint, save_checkpoint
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
        (lambda net: net.layers[3].float(), "'layers.3.weight' is torch.bfloat16"),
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


@pytest.mark.host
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
