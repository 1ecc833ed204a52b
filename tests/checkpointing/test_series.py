"""`keep` and latest_checkpoint()."""

import os
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.ranks import on_ranks
from support.split_model import groups_for

from gradbuf import latest_checkpoint, load_checkpoint, save_checkpoint
from gradbuf._checkpoint import folder, storage

pytestmark = pytest.mark.cpu_only
RELEASED = Path(__file__).parents[1] / "checkpoints" / "format-1"
MODEL = torch.nn.Linear(2, 2)


def names_in(parent):
    return {path.name for path in parent.iterdir()}


def save_and_be_killed(root, **options):
    with (
        mock.patch.object(folder, "commit", side_effect=OSError),
        mock.patch.object(folder, "abandon"),
    ):
        with pytest.raises(RuntimeError):
            save_checkpoint(root, MODEL, **options)


def truncate(root):
    os.truncate(next(root.rglob("*.distcp")), 5)


@on_ranks(2)
@pytest.mark.parametrize("blocking", [True, False])
def test_the_last_saves_stay_whatever_their_numbers(rank, blocking, tmp_path):
    run, steps = tmp_path / "run", [9, 10, 11, 4, 4, 5]
    assert latest_checkpoint(run) is None
    for count, step in enumerate(steps, 1):
        # Each job's clock is behind the last one's.
        with mock.patch.object(time, "time_ns", return_value=10**18 - count * 10**9):
            save_checkpoint(run / f"step-{step}", MODEL, extra=count, keep=3, blocking=blocking)
        assert (
            latest_checkpoint(run)
            == latest_checkpoint(run / f"step-{step}")
            == run / f"step-{step}"
        )
        assert names_in(run) == {f"step-{s}" for s in list(dict.fromkeys(steps[:count]))[-3:]}
        assert load_checkpoint(latest_checkpoint(run), MODEL) == count


@on_ranks(1)
def test_only_its_own_series_is_deleted(rank, tmp_path):
    run = tmp_path / "run"
    shutil.copytree(RELEASED, run / "step-0")
    save_checkpoint(run / "step-1", MODEL)
    save_checkpoint(run / "ema-1", MODEL, keep=1)
    for seed in (1, 2):
        save_checkpoint(run / f"seed{seed}-step9", MODEL, keep=1)
    assert {"seed1-step9", "seed2-step9"} <= names_in(run)
    save_checkpoint(tmp_path / "elsewhere/step-2", MODEL, keep=1)
    (run / "step-2").symlink_to(tmp_path / "elsewhere/step-2")
    (run / "step-3").write_text("a file")
    (run / "step-4").mkdir()
    (run / "step-4/gradbuf.json").write_text('{"bucket_cap_mb": 25}')
    save_checkpoint(run / "step-5", MODEL, keep=1)
    (run / "step-5").rename(run / "best-5")
    theirs = set(tmp_path.rglob("*"))
    save_checkpoint(run / "step-6", MODEL, keep=1)
    (run / "step-6/tokenizer.json").write_text("{}")
    save_and_be_killed(run / "step-7", keep=1)
    assert latest_checkpoint(run) == run / "step-6"
    save_checkpoint(run / "step-8", MODEL, keep=1)
    left = {
        path for path in tmp_path.rglob("*") if "step-8" not in path.relative_to(tmp_path).parts
    }
    assert left == theirs | {run / "step-6", run / "step-6/tokenizer.json"}


@on_ranks(1)
def test_failed_and_damaged_saves_do_not_count(rank, tmp_path):
    for step in (1, 2):
        save_checkpoint(tmp_path / f"step-{step}", MODEL, keep=2)
    with mock.patch.object(storage._SavePlanner, "resolve_data", side_effect=OSError("No space")):
        with pytest.raises(RuntimeError, match="No space"):
            save_checkpoint(tmp_path / "step-3", MODEL, keep=1)
    assert names_in(tmp_path) == {"step-1", "step-2"}
    truncate(tmp_path / "step-2")
    with pytest.warns(RuntimeWarning, match="passed over.*step-2.*truncated"):
        assert latest_checkpoint(tmp_path) == tmp_path / "step-1"
    save_and_be_killed(tmp_path / "step-4", keep=2)
    save_checkpoint(tmp_path / "step-5", MODEL, keep=2)
    assert names_in(tmp_path) == {"step-1", "step-2", "step-5"}
    truncate(tmp_path / "step-1"), truncate(tmp_path / "step-5")
    with pytest.raises(RuntimeError, match=r"no checkpoint in .* is whole"):
        latest_checkpoint(tmp_path)


@on_ranks(1)
def test_checkpoints_of_the_first_release_are_found(rank, tmp_path):
    for name in ("step-10", "step-9"):
        shutil.copytree(RELEASED, tmp_path / name)
        os.utime(tmp_path / name / "gradbuf.json", (1000, 1000))
    assert latest_checkpoint(tmp_path) == tmp_path / "step-10"
    save_checkpoint(tmp_path / "final", MODEL)
    assert latest_checkpoint(tmp_path) == tmp_path / "final"


@on_ranks(2)
def test_each_process_group_has_its_own_series(rank, tmp_path):
    alone = groups_for(tensor=2).data
    for step in range(2):
        save_checkpoint(
            tmp_path / f"rank{rank.index}-step{step}", MODEL, keep=1, process_group=alone
        )
    torch.distributed.barrier()
    assert names_in(tmp_path) == {"rank0-step1", "rank1-step1"}


@on_ranks(2)
def test_a_bad_option_on_one_rank_raises_on_all(rank, tmp_path):
    for name, value in [("keep", 0), ("keep", True), ("keep", "2"), ("blocking", "false")]:
        with pytest.raises(RuntimeError, match=f"{name} must be.*was not saved"):
            save_checkpoint(tmp_path, MODEL, **({name: value} if rank.index else {}))
    assert not names_in(tmp_path)
