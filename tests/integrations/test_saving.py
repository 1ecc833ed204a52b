"""The frameworks' one file with a sharded optimizer's whole state, against full_state_dict()."""

import copy
import errno
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.oracle import wrap
from support.ranks import on_ranks
from torch import nn

from gradbuf._checkpoint import one_file
from gradbuf._torch import map_plain_tensors
from gradbuf.integrations import _saving
from gradbuf.optim import AdamW, MixedPrecisionOptimizer


def build(rank, kind="adamw", shard=True):
    torch.manual_seed(0)
    kernel = torch.randn(8, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    shapes = [(96, 64), (5, 7), (), (3,), (4,)]
    module = nn.ParameterList([*map(torch.randn, shapes), kernel]).to(rank.device, torch.bfloat16)
    module.append(torch.randn(70).to(rank.device))
    module[4].requires_grad_(False)
    model, params = wrap(module), list(module)
    if kind in ("adamw", "bf16_moments"):
        dtype = torch.float32 if kind == "adamw" else torch.bfloat16
        return model, AdamW(params, lr=0.1, shard=shard, overlap_gather=shard, moments_dtype=dtype)
    if kind == "muon":
        inner = [torch.optim.Muon(params[:2]), torch.optim.AdamW(params[2:])]
    else:
        from torchao.optim import AdamW8bit

        inner = AdamW8bit(params)
    return model, MixedPrecisionOptimizer(inner, shard=shard)


def train(model, optimizer, steps=range(2)):
    """All ranks have the same small whole gradients, so any number of them gives the same bits."""
    for step in steps:
        model.state_dict()
        params = (param for param in model.parameters() if param.requires_grad)
        signs = ((p, (torch.arange(p.numel()) + step) % 3 - 1) for p in params)
        sum((p.flatten() * 3 * sign.to(p)).sum() for p, sign in signs).backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def write(rank, optimizer, path, writers=(0,)):
    # Most tensors take several pieces, and some pieces come from two ranks.
    with mock.patch.object(one_file, "PIECE_BYTES", 1000), _saving.Save() as save:
        value = {"before": torch.arange(5), "optimizer": save.state_dict(optimizer)}
        save.write(value, path if rank.index in writers else None)


def assert_same(found, expected):
    assert found["param_groups"] == expected["param_groups"]
    assert found["state"] and list(found["state"]) == list(expected["state"])
    ours, theirs = [], []
    for tensors, saved in ((ours, found), (theirs, expected)):
        map_plain_tensors(lambda t, to=tensors: to.append(t) or t, dict(saved["state"]))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)


@on_ranks(1, 3)
@pytest.mark.parametrize(
    "kind", ["adamw", "bf16_moments", "muon", pytest.param("8bit", marks=pytest.mark.cpu_only)]
)
def test_the_file_has_the_whole_state_and_is_a_sound_archive(rank, kind, tmp_path):
    model, optimizer = train(*build(rank, kind))
    with torch.no_grad():
        # An edited weight wins over its master.
        model.state_dict()["module.0"][::5] = 7
    path = tmp_path / f"node{rank.index // 2}" / "é.pt"
    write(rank, optimizer, path, writers=(0, 2))
    assert_same(torch.load(path)["optimizer"], optimizer.full_state_dict())
    assert torch.equal(torch.load(path)["before"], torch.arange(5))
    assert list(path.parent.iterdir()) == [path]
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def _save_and_go_on(rank, kind, path):
    model, optimizer = train(*build(rank, kind))
    write(rank, optimizer, path)
    before = {key: value.tolist() for key, value in model.state_dict().items()}
    return before, [
        p.tolist() for p in train(model, optimizer, range(2, 4))[0].state_dict().values()
    ]


def _resume(rank, kind, path, weights, shard):
    model, optimizer = build(rank, kind, shard)
    model.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    with _saving.mapping([path.name]):
        optimizer.load_state_dict(torch.load(path)["optimizer"])
    with open("/proc/self/maps") as maps:
        assert str(path) not in maps.read()
    return [p.tolist() for p in train(model, optimizer, range(2, 4))[0].state_dict().values()]


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_it_resumes_exactly_at_other_numbers_of_ranks_sharded_or_not(pools, kind, tmp_path):
    saved = {"kind": kind, "path": tmp_path / "state"}
    weights, expected = pools.run(3, _save_and_go_on, **saved)[0]
    for world, shard in ((1, True), (2, True), (2, False)):
        assert pools.run(world, _resume, **saved, weights=weights, shard=shard)[0] == expected


@on_ranks(2)
@pytest.mark.parametrize("step", ["begin", "fill", "finish", "commit"])
def test_a_full_disk_raises_on_all_ranks_and_keeps_the_earlier_file(rank, step, tmp_path):
    model, optimizer = train(*build(rank))
    write(rank, optimizer, path := tmp_path / "state")
    earlier = path.read_bytes()
    train(model, optimizer)
    with (
        mock.patch.object(one_file._Draft, step, side_effect=OSError(errno.ENOSPC, "No space")),
        pytest.raises((OSError, RuntimeError), match="No space"),
    ):
        write(rank, optimizer, path)
    dist.barrier()
    assert path.read_bytes() == earlier and list(tmp_path.iterdir()) == [path]
    dist.barrier()
    write(rank, optimizer, path)
    assert_same(torch.load(path)["optimizer"], optimizer.full_state_dict())


@on_ranks(2)
def test_two_optimizers_go_into_one_file_or_one_each(rank, tmp_path):
    runs = [train(*build(rank, kind)) for kind in ("adamw", "muon")]
    with _saving.Save() as save:
        states = [save.state_dict(optimizer) for _, optimizer in runs]
        for name, value in {"both": states, "second": states[1]}.items():
            save.write(value, None if rank.index else tmp_path / name)
    found = [*torch.load(tmp_path / "both"), torch.load(tmp_path / "second")]
    for saved, (_, optimizer) in zip(found, [*runs, runs[1]], strict=True):
        assert_same(saved, optimizer.full_state_dict())


@pytest.mark.cpu_only
def test_gaps_beyond_4_gib_are_found(tmp_path):
    """Most of the large one stays a hole in the file."""
    blanks = [one_file.blank_like(torch.empty(n, device="meta")) for n in (2**30 + 3, 3)]
    values, draft = torch.tensor([1.0, 2, 3]), one_file._Draft(tmp_path / "large")
    draft.begin([*blanks, values], {blank.data_ptr() for blank in blanks})
    for blank in blanks:
        draft.fill(blank, blank.nbytes - values.nbytes, values.view(torch.uint8))
    draft.finish()
    draft.commit()
    assert [t[-3:].tolist() for t in torch.load(tmp_path / "large", mmap=True)] == [[1, 2, 3]] * 3
    with zipfile.ZipFile(tmp_path / "large") as archive:
        assert archive.read("archive/data/1") == values.numpy().tobytes()
    (tmp_path / "large").unlink()


@on_ranks(2)
def test_the_next_save_removes_the_draft_of_a_killed_one(rank, tmp_path):
    _, optimizer = train(*build(rank))
    if rank.index == 0:
        for name in ("state", "another"):
            one_file._Draft(tmp_path / name).finish()
    write(rank, optimizer, tmp_path / "state")
    assert len(list(tmp_path.glob(".gradbuf-draft-*"))) == 1


@on_ranks(2)
@pytest.mark.parametrize("readers", [(0,), (1,), (0, 1)])
def test_a_hook_may_read_and_edit_the_state_on_any_ranks(rank, readers, tmp_path):
    _, optimizer = train(*build(rank))
    expected = optimizer.full_state_dict()
    with _saving.Save() as save:
        saved = save.state_dict(optimizer)
        if rank.index in readers:
            assert_same(copy.deepcopy(saved), expected)
            saved["state"][0]["exp_avg"].zero_()
        save.write(saved, None if rank.index else tmp_path / "state")
    if 0 in readers:
        expected["state"][0]["exp_avg"].zero_()
    assert_same(torch.load(tmp_path / "state"), expected)


@on_ranks(2)
def test_state_that_is_left_out_is_not_sent_and_cannot_be_read_later(rank, tmp_path):
    _, optimizer = train(*build(rank))
    with _saving.Save() as save, mock.patch.object(one_file.ScatteredTensor, "put_own") as sending:
        saved = save.state_dict(optimizer)
        save.write(saved["param_groups"], None if rank.index else tmp_path / "state")
    assert not sending.called and torch.load(tmp_path / "state")[0]["lr"] == 0.1
    with pytest.raises(RuntimeError, match="never gathered"):
        saved["state"][0]


@pytest.mark.cpu_only
def test_a_file_that_cannot_be_mapped_loads_and_torch_is_left_as_it_was(tmp_path):
    torch.save(torch.arange(3), tmp_path / "old", _use_new_zipfile_serialization=False)
    original = torch.load
    with pytest.raises(FileNotFoundError), _saving.mapping(["old", "missing"]):
        assert torch.load(tmp_path / "old").tolist() == [0, 1, 2]
        torch.load(tmp_path / "missing")
    assert torch.load is original
