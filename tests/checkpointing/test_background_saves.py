"""save_checkpoint(blocking=False)."""

import contextlib
import threading
from concurrent import futures
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.oracle import Stack, wrap
from support.ranks import on_ranks
from support.resumable import build, train
from support.scripts import outcome, ranks_running
from support.stepping import assert_identical, both_optimizers, snapshot
from support.streams import new_streams

from gradbuf import latest_checkpoint, load_checkpoint, save_checkpoint
from gradbuf._checkpoint import host_copies, storage


@contextlib.contextmanager
def writes_held():
    """A background save writes nothing until the block ends, or the event is set."""
    gate, write = threading.Event(), storage.Writer.write

    def held(writer):
        assert threading.current_thread() is threading.main_thread() or gate.wait(60)
        return write(writer)

    with mock.patch.object(storage.Writer, "write", held):
        try:
            yield gate
        finally:
            gate.set()


def full_disk(here):
    failing = mock.patch.object(
        storage._SavePlanner, "resolve_data", side_effect=OSError("No space")
    )
    return failing if here else contextlib.nullcontext()


@on_ranks(1, 3)
@both_optimizers
def test_it_holds_the_state_at_the_call_while_training_goes_on(rank, kind, tmp_path):
    # On a stream of its own, with weights still being gathered at the call.
    stream = contextlib.nullcontext() if rank.device.type == "cpu" else new_streams(rank, 1)[0]
    with stream:
        twin, run = build(rank, kind), build(rank, kind)
        for each in (twin, run):
            torch.manual_seed(0)
            train(rank, *each, range(2))
        extra = {"seen": [rank.index], "sum": torch.zeros(1, device=rank.device)}
        with writes_held():
            pending = save_checkpoint(tmp_path, *run, extra=extra, blocking=False)
            extra["seen"].append(9), extra["sum"].add_(1)
            train(rank, *run, range(2, 4))
            assert not pending.done() and not pending.cancel()
            assert not (tmp_path / "gradbuf.json").exists()
            with pytest.raises(futures.TimeoutError):
                pending.result(0)
        train(rank, *run, range(4, 8))
        assert pending.result() is None
        assert load_checkpoint(tmp_path, *run) == {"seen": [rank.index], "sum": torch.zeros(1)}
        assert_identical(snapshot(*run), snapshot(*twin))


@on_ranks(2)
def test_a_rank_copies_only_what_it_writes_and_to_the_host(rank, tmp_path):
    model, copies = wrap(Stack().to(rank.device)), []
    stage = host_copies.staging.BlockingAsyncStager.stage

    def watched(stager, boxes):
        staged = stage(stager, boxes)
        copies.extend(staged["tensors"])
        return staged

    with mock.patch.object(host_copies.staging.BlockingAsyncStager, "stage", watched), rank.device:
        save_checkpoint(tmp_path, model, blocking=False).result()
    assert all(box.is_cpu for box in copies)
    counts = rank.gather(torch.tensor(sum(box.numel() for box in copies), device=rank.device))
    assert all(counts) and sum(counts) == sum(param.numel() for param in model.parameters())


@pytest.mark.cpu_only
@on_ranks(2)
def test_later_calls_come_after_it(rank, tmp_path):
    model = wrap(Stack(1))

    def after_a_slow_save(extra, call):
        with writes_held() as gate:
            pending = save_checkpoint(tmp_path, model, extra=extra, blocking=False)
            threading.Timer(0.1, gate.set).start()
            result = call()
            assert pending.done()
        return result

    assert after_a_slow_save(1, lambda: latest_checkpoint(tmp_path)) == tmp_path
    assert after_a_slow_save(2, lambda: load_checkpoint(tmp_path, model)) == 2
    after_a_slow_save(3, lambda: save_checkpoint(tmp_path, model, extra=4))
    assert load_checkpoint(tmp_path, model) == 4 and len(list(tmp_path.iterdir())) == 2


@pytest.mark.cpu_only
@on_ranks(2)
def test_it_finishes_while_one_rank_waits_in_the_store(rank, tmp_path):
    store = dist.distributed_c10d._get_default_store()
    with writes_held() as gate:
        pending = save_checkpoint(tmp_path, wrap(Stack(1)), blocking=False)
        threading.Timer(0.1, gate.set).start()
        if rank.index == 0:
            pending.result(20)
            store.set(tmp_path.name, "saved")
        assert store.get(tmp_path.name) == b"saved"
    pending.result()


@pytest.mark.cpu_only
@on_ranks(2)
@pytest.mark.parametrize("askers", [(0, 1), (0,), ()], ids=str)
@pytest.mark.parametrize("call", [save_checkpoint, load_checkpoint])
def test_an_error_reaches_every_rank_once(rank, askers, call, tmp_path):
    model = wrap(Stack(1))
    save_checkpoint(tmp_path, model, extra="first")
    with full_disk(rank.index):
        pending = save_checkpoint(tmp_path, model, extra="second", blocking=False)
        assert latest_checkpoint(tmp_path) == tmp_path
    if rank.index in askers:
        with pytest.raises(RuntimeError, match=r"rank 1 could not write.*No space.*not saved"):
            pending.result()
    if len(askers) < 2:
        with pytest.raises(RuntimeError, match=r"the background save to .* failed.*No space"):
            call(tmp_path, model)
    assert load_checkpoint(tmp_path, model) == "first" and len(list(tmp_path.iterdir())) == 2


# Rank 1 is slow to write. Rank 0 has to outlive its own part, and commit.
LAST_LINES = """
    from gradbuf._checkpoint import storage
    folder, write = {folder!r}, storage.Writer.write

    def slow(writer):
        time.sleep(0.5 * rank)
        if rank and {fails}:
            raise OSError("No space")
        return write(writer)

    storage.Writer.write = slow
    log = open(f"{{folder}}-{{rank}}.log", "w")
    log.write("unflushed")
    pending = gradbuf.save_checkpoint(folder, model, blocking=False)
    step()
    if {destroys}:
        dist.destroy_process_group()
        print("done at destroy:", pending.done())
"""


@pytest.mark.cpu_only
@pytest.mark.heavy
@pytest.mark.parametrize(("fails", "destroys"), [(False, False), (True, True)])
def test_the_end_of_a_script_waits_for_it(fails, destroys, tmp_path):
    folder = tmp_path / "run"
    script = LAST_LINES.format(folder=str(folder), fails=fails, destroys=destroys)
    with ranks_running(script, 2, tmp_path) as processes:
        for code, output in map(outcome, processes):
            assert code == fails, output
            assert ("the background save to" in output and "No space" in output) == fails
            assert ("done at destroy: True" in output) == destroys
    assert latest_checkpoint(folder) == (None if fails else folder)
    assert [log.read_text() for log in tmp_path.glob("*.log")] == ["unflushed"] * 2
