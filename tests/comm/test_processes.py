"""Ranks that die, are interrupted or exit."""

import signal

import pytest
from support.scripts import outcome, ranks_running

pytestmark = pytest.mark.cpu_only


def test_a_dead_rank_is_named(tmp_path):
    script = """
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        step()
    """
    with ranks_running(script, 3, tmp_path) as ranks:
        for code, output in (outcome(ranks[0]), outcome(ranks[2])):
            assert code == 1 and "Missing: rank 1." in output, output


def test_a_rank_that_is_found_dead_during_backward_is_named_again_afterwards(tmp_path):
    script = """
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        for param in model.parameters():
            param.register_hook(lambda grad: time.sleep(0.05))
        try:
            step()
        except RuntimeError:
            step()
    """
    with ranks_running(script, 2, tmp_path) as ranks:
        code, output = outcome(ranks[0])
        assert code == 1 and "because an earlier sync failed" in output, output


def test_ctrl_c_ends_a_stalled_sync(tmp_path):
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if rank == 1:
            sys.stdin.read()
        monitor = gradbuf._comm.stall.StallMonitor
        monitor._sign_in = lambda *_: print("waiting", flush=True)
        step()
    """
    with ranks_running(script, 2, tmp_path) as ranks:
        assert "waiting\n" in iter(ranks[0].stdout.readline, "")
        ranks[0].send_signal(signal.SIGINT)
        code, output = outcome(ranks[0])
        assert code == -signal.SIGINT and output.endswith("KeyboardInterrupt\n"), output


EXITS = {
    "with everything alive": "",
    "after destroy_process_group": "dist.destroy_process_group()",
    "after a second group": """
        dist.destroy_process_group()
        del model
        store = dist.FileStore(sys.argv[3] + "-again")
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
        model = gradbuf.DistributedDataParallel(torch.nn.Linear(8, 8))
        step()
    """,
    "after a forked child": """
        import warnings
        # Python 3.12 warns of any fork in a process with threads.
        warnings.filterwarnings("ignore", message=".*use of fork")
        if (child := os.fork()) == 0:
            del model
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        step()
    """,
}


@pytest.mark.parametrize("when", EXITS)
def test_a_clean_exit(tmp_path, when):
    with ranks_running(EXITS[when], 2, tmp_path) as ranks:
        assert [outcome(process) for process in ranks] == [(0, "")] * 2


def test_exit_with_buckets_in_flight(tmp_path):
    script = """
        if rank == 1:
            sys.stdin.read()
        model.module[0].bias.register_hook(lambda grad: 1 / 0)
        step()
    """
    with ranks_running(script, 2, tmp_path) as ranks:
        code, output = outcome(ranks[0])
        assert code == 1 and output.endswith("ZeroDivisionError: division by zero\n"), output
