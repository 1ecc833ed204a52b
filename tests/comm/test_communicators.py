"""gradbuf's own communicators: how they are made, and how they follow and end with their parent."""

import os
import pathlib
import signal
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.oracle import Stack, Twins, batch, loss_of, normal_step, wrap
from support.ranks import LOOPBACK, on_ranks
from support.scripts import outcome, ranks_running
from support.stepping import fused
from torch.distributed import distributed_c10d as c10d

from gradbuf._comm import communicators, context, interfaces, stall


def open_sockets():
    return sum("socket" in os.path.realpath(fd) for fd in pathlib.Path("/proc/self/fd").iterdir())


@pytest.mark.cpu_only
@on_ranks(2)
def test_destroying_a_group_closes_our_connections_under_a_living_wrapper(rank):
    group = dist.new_group()
    before = open_sockets()
    model = wrap(Stack(), process_group=group)
    normal_step(rank)(model, 0)
    assert open_sockets() > before
    dist.barrier()
    dist.destroy_process_group(group)
    assert open_sockets() <= before


@on_ranks(1, 2)
def test_what_needs_no_other_rank_works_after_the_group_is_destroyed(rank):
    group = dist.new_group()
    model = wrap(Stack().to(rank.device), process_group=group)
    optimizer = fused(model.parameters(), shard=True, overlap_gather=True)
    normal_step(rank)(model, 0)
    optimizer.step()
    optimizer.zero_grad()
    dist.destroy_process_group(group)
    rank.assert_same_everywhere(model.state_dict().values())
    loss = loss_of(model(batch(rank)))
    assert loss.isfinite() and model.report().syncs == 1
    if rank.world == 1:
        return loss.backward()
    with pytest.raises(RuntimeError, match="process group has been destroyed"):
        loss.backward()


@on_ranks(2)
def test_aborting_the_group_from_another_thread_ends_a_stalled_sync(rank):
    group = dist.new_group()
    model = wrap(Stack().to(rank.device), process_group=group)
    if rank.index == 0:
        watchdog = threading.Timer(0.5, c10d._abort_process_group, [group])
        watchdog.start()
        with pytest.raises(RuntimeError, match=r"aborted|destroyed"):
            normal_step(rank)(model, 0)
        watchdog.join()
    dist.barrier()
    if rank.index == 1:
        c10d._abort_process_group(group)
    assert model._engine_group.dense.comm.buckets is None


@on_ranks(2)
@pytest.mark.parametrize("change", ["shorter", "longer"])
def test_a_later_change_of_the_timeout_is_followed(rank, change):
    first, second = (60, 3) if change == "shorter" else (3, 60)
    group = dist.new_group(timeout=timedelta(seconds=first))
    twins = Twins(rank, Stack(), process_group=group)
    group.set_timeout(timedelta(seconds=second))
    if change == "longer":
        time.sleep(3.5 * rank.index)
        twins.train(normal_step(rank), steps=1)
    elif rank.index == 0:
        with pytest.raises(RuntimeError, match=r"Missing: rank 1\..*no answer in 2 s"):
            normal_step(rank)(twins.wrapped, 0)
    dist.barrier()


@pytest.mark.accelerator
@on_ranks(2)
def test_torch_neither_lists_nor_splits_nor_wraps_our_communicator(rank):
    group, helper, seen = dist.new_group(), c10d._new_process_group_helper, []
    names, bound = dict(c10d._world.pg_names), dist.group.WORLD.bound_device_id

    def spy(*arguments, **options):
        seen.append((dist.group.WORLD.bound_device_id, dist.get_debug_level()))
        return helper(*arguments, **options)

    dist.group.WORLD.bound_device_id = rank.device
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        with mock.patch.object(c10d, "_new_process_group_helper", spy):
            model = wrap(Stack().to(rank.device), process_group=group)
        assert dist.group.WORLD.bound_device_id == rank.device
        assert dist.get_debug_level() == dist.DebugLevel.DETAIL
    finally:
        dist.group.WORLD.bound_device_id = bound
        dist.set_debug_level(dist.DebugLevel.OFF)
    assert seen == ([] if dist.get_backend() == "gloo" else [(None, dist.DebugLevel.OFF)])
    assert model._engine_group.dense.comm.buckets is not group and c10d._world.pg_names == names


class Options:
    """In place of NCCL's on a build of torch that has none."""

    def __init__(self):
        self.config, self.is_high_priority_stream = mock.Mock(), False

    def __copy__(self):
        twin = Options()
        vars(twin).update(vars(self))
        return twin


@pytest.mark.cpu_only
@on_ranks(1)
def test_a_device_library_gets_the_parents_options(rank):
    options = dist.ProcessGroupNCCL.Options() if dist.is_nccl_available() else Options()
    options._timeout, options.is_high_priority_stream = timedelta(seconds=7), True
    options.config.max_ctas, options.config.net_name, options.config.collnet_enable = 4, "IB", 1
    with (
        mock.patch("gradbuf._torch.c10d._options", lambda *_: options),
        mock.patch.object(communicators, "backend_names", lambda _: {"cuda": "nccl"}),
        mock.patch.object(c10d, "_new_process_group_helper", side_effect=KeyError) as helper,
        pytest.raises(KeyError),
    ):
        communicators.new_like(dist.group.WORLD, torch.device("cuda", 3), dist.HashStore(), "x")
    given = helper.call_args.kwargs
    assert (given["device_id"].index, given["timeout"].seconds) == (3, 7)
    ours = given["backend_options"]
    assert ours is not options and ours.is_high_priority_stream
    assert (ours.config.max_ctas, ours.config.net_name, ours.config.collnet_enable) == (4, "IB", 1)


@pytest.mark.cpu_only
def test_a_back_end_is_known_by_what_it_serves_and_not_by_its_name():
    with mock.patch.dict(dist.Backend.backend_capability, {"nccl-lazy": ["cuda"]}):
        names = ("nccl", "nccl-lazy", "xccl", "gloo", "mpi")
        found = [communicators.abilities(name).waits_on_stream for name in names]
    assert found == [True, True, True, False, False]


@pytest.mark.accelerator
@on_ranks(2)
@pytest.mark.parametrize("holds_gradients", [False, True])
def test_connecting_copies_no_empty_bucket_and_loses_no_gradient(rank, holds_gradients):
    model = wrap(Stack().to(rank.device))
    if holds_gradients:
        with model.no_sync():
            normal_step(rank)(model, 0)
    before = [param.main_grad.clone() for param in model.parameters()]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model._engine_group.dense.shard_gradients()
    assert any(event.name == "aten::zeros_like" for event in profile.events()) == holds_gradients
    assert all(map(torch.equal, before, (param.main_grad for param in model.parameters())))


INTERFACES = ["lo", "docker0", "eth0", "eth10", "ib0"]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("environment", "host_name_is_reachable", "expected"),
    [
        ({"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "ib"}, False, []),
        ({"NCCL_SOCKET_IFNAME": "eth"}, True, ["eth0", "eth10"]),
        ({"NCCL_SOCKET_IFNAME": "=eth1,ib0"}, True, ["ib0"]),
        ({"NCCL_SOCKET_IFNAME": "^lo,docker"}, True, ["eth0", "eth10", "ib0"]),
        ({"NCCL_SOCKET_IFNAME": "^=lo,docker,eth0"}, True, ["docker0", "eth10", "ib0"]),
        ({}, True, []),
        ({}, False, ["ib0", "eth0", "eth10", "ib0"]),
    ],
)
def test_gloo_takes_the_interface_that_nccl_would(environment, host_name_is_reachable, expected):
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.object(interfaces, "_running", lambda: INTERFACES),
        mock.patch.object(interfaces, "_node_name_is_reachable", lambda: host_name_is_reachable),
    ):
        assert interfaces.candidates() == expected


@pytest.mark.sim
@on_ranks(2)
def test_agreements_connect_over_nccls_interface(rank):
    group, create = dist.new_group(), dist.ProcessGroupGloo.create_device
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="", NCCL_SOCKET_IFNAME=f"={LOOPBACK}"),
        mock.patch.object(dist.ProcessGroupGloo, "create_device", side_effect=create) as spy,
    ):
        twins = Twins(rank, Stack(), process_group=group)
    assert mock.call(interface=LOOPBACK) in spy.call_args_list
    twins.train(normal_step(rank), steps=1)


@pytest.mark.sim
@on_ranks(2)
def test_ranks_that_gloo_could_not_connect_are_not_tried_again(rank):
    with (
        mock.patch.object(communicators, "new_gloo", side_effect=OSError("no route")) as connect,
        mock.patch.dict(context._unreachable),
        pytest.warns(RuntimeWarning, match="no route.*overlaps nothing"),
    ):
        both = [Twins(rank, Stack(), process_group=dist.new_group()) for _ in range(2)]
    assert connect.call_count == 1

    def program(model, step):
        if rank.index != step:
            normal_step(rank)(model, step)
        model.finish_grad_sync()

    both[1].train(program)


class CountingStore(dist.HashStore):
    requests = 0

    def __getattribute__(self, name):
        CountingStore.requests += name in ("set", "get", "add", "check")
        return super().__getattribute__(name)


@pytest.mark.cpu_only
def test_naming_a_stalled_rank_does_not_take_ranks_squared_requests():
    world, store, answers = 128, CountingStore(), []
    monitors = [stall.StallMonitor(store, rank, range(world), 12) for rank in range(world - 1)]
    # Ranks sign in while they wait, long before one gives up.
    for monitor in monitors:
        monitor._post(1)
    threads = [threading.Thread(target=lambda m=m: answers.append(m._blame(1))) for m in monitors]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(answers) == world - 1 and all("Missing: rank 127." in text for text in answers)
    # Each polls for the answer some 40 times.
    assert CountingStore.requests < 64 * world


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "call", ["step()", "gradbuf.DistributedDataParallel(torch.nn.Linear(1, 1))"]
)
def test_a_frozen_store_is_named(tmp_path, call):
    script = f"""
        import datetime
        server = dist.TCPStore("127.0.0.1", 0, is_master=True) if rank == 0 else None
        port = [server and server.port]
        dist.broadcast_object_list(port)
        dist.destroy_process_group()
        dist.init_process_group(
            "gloo", store=server or dist.TCPStore("127.0.0.1", port[0]), rank=rank,
            world_size=world, timeout=datetime.timedelta(seconds=6),
        )
        model = gradbuf.DistributedDataParallel(torch.nn.Linear(8, 8))
        step()
        print("ready", flush=True)
        sys.stdin.readline()
        {call}
    """
    with ranks_running(script, 2, tmp_path) as ranks:
        assert all("ready\n" in iter(process.stdout.readline, "") for process in ranks)
        ranks[0].send_signal(signal.SIGSTOP)
        code, output = outcome(ranks[1])
        assert code == 1 and "The store does not answer" in output and "rank 0" in output, output


@pytest.mark.sim
def test_a_rank_that_raises_outside_backward_exits_alone_and_is_named(tmp_path):
    script = """
        if rank == 1:
            raise KeyError("in the data loader")
        sys.stdin.read()
        step()
    """
    with ranks_running(script, 2, tmp_path, simulated=True) as ranks:
        code, output = outcome(ranks[1])
        assert code == 1 and output.endswith("KeyError: 'in the data loader'\n"), output
        code, output = outcome(ranks[0])
        assert code == 1 and "Missing: rank 1." in output, output


@pytest.mark.sim
@pytest.mark.parametrize("ending", ["", "dist.destroy_process_group()"])
def test_a_clean_exit_with_a_gather_in_flight(tmp_path, ending):
    script = f"""
        optimizer = gradbuf.optim.AdamW(model.parameters(), shard=True, overlap_gather=True)
        optimizer.step()
        {ending}
    """
    with ranks_running(script, 2, tmp_path, simulated=True) as ranks:
        assert [outcome(process) for process in ranks] == [(0, "")] * 2
