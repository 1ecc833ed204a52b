"""Real ranks in processes of their own, started once and reused by all tests."""

import atexit
import contextlib
import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest import mock

import pytest
import simulator
import torch
import torch.distributed as dist

from support import table_twins

TIMEOUT_SECONDS = 60
GROUPS_WORTH_A_RESTART = 8
LOOPBACK = "lo0" if os.uname().sysname == "Darwin" else "lo"


@dataclass(frozen=True)
class Rank:
    index: int
    world: int
    device: torch.device

    def randn(self, *shape, seed=0, dtype=torch.float32):
        """Differs by rank and by seed."""
        generator = torch.Generator().manual_seed(1000 * seed + self.index)
        return torch.randn(shape, generator=generator).to(self.device, dtype)

    def gather(self, tensor):
        parts = [torch.empty_like(tensor.contiguous()) for _ in range(self.world)]
        dist.all_gather(parts, tensor.detach().contiguous())
        return parts

    def assert_same_everywhere(self, tensors):
        for tensor in tensors:
            for part in self.gather(tensor):
                assert torch.equal(part, tensor)


def _set_up_device(index, world, device_type):
    if device_type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        return torch.device("cpu")
    if device_type == "sim":
        simulator.install()
        table_twins.install()
    count = torch.accelerator.device_count()
    if world > count:
        # NCCL refuses two ranks on one card only if it takes them to be on one host.
        os.environ["NCCL_HOSTID"] = f"rank-{index}"
    torch.accelerator.set_device_index(index % count)
    # The oracle needs two runs of a convolution to agree.
    torch.backends.cudnn.deterministic = True
    return torch.device(device_type, index % count)


@contextlib.contextmanager
def _failing_on_hazards(device):
    if device.type == "sim":
        torch.accelerator.synchronize()
    yield
    if device.type == "sim":
        simulator.assert_no_hazard()


def _serve(index, world, device_type, backend, environment, port, pipe):
    os.environ.update(environment, GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, Gloo's reader would preempt a sender and spin on its lock.
        # Some sandboxes have no such policy.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    device = _set_up_device(index, world, device_type)
    dist.init_process_group(
        backend or dist.get_default_backend_for_device(device),
        store=dist.TCPStore("127.0.0.1", port),
        rank=index,
        world_size=world,
        timeout=timedelta(seconds=TIMEOUT_SECONDS),
    )
    atexit.register(gc.unfreeze)
    while (job := pipe.recv()) is not None:
        module, name, arguments = job
        try:
            function = getattr(importlib.import_module(module), name)
            with warnings.catch_warnings(), _failing_on_hazards(device):
                # Among them the fallback to the reference kernel.
                warnings.filterwarnings("error", message="gradbuf")
                torch.manual_seed(0)
                result = getattr(function, "body", function)(
                    Rank(index, world, device), **arguments
                )
            gc.collect()
            # Later collections then pass over the many objects that imports have made.
            gc.freeze()
            pipe.send((True, result))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
    dist.destroy_process_group()


def _count_groups(rank):
    return len(dist.distributed_c10d._world.pg_map)


@functools.cache
def _forking_context():
    """Its processes have torch imported already, which would take each of them five seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.checkpoint"])
    # torch._dynamo imports Triton, which reads this then.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        forkserver.ensure_running()
    return context


class Pool:
    def __init__(self, context, world, *setup):
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        self._pipes, self._processes = [], []
        for index in range(world):
            ours, theirs = context.Pipe()
            arguments = (index, world, *setup, self._store.port, theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, arguments):
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        results, failures = {}, []
        deadline = time.monotonic() + 10 * TIMEOUT_SECONDS
        waiting = list(self._pipes)
        while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                waiting.remove(pipe)
                index = self._pipes.index(pipe)
                try:
                    passed, results[index] = pipe.recv()
                except EOFError:
                    passed, results[index] = False, "the process died"
                if not passed:
                    failures.append(f"rank {index}: {results[index]}")
                    # The others are probably waiting for this one.
                    deadline = min(deadline, time.monotonic() + 1)
        failures += [f"rank {self._pipes.index(pipe)}: no answer" for pipe in waiting]
        if failures:
            raise AssertionError("\n".join(failures))
        return [results[index] for index in sorted(results)]

    def close(self, politely):
        """Returns the ranks' exit codes."""
        for pipe in self._pipes if politely else ():
            pipe.send(None)
        for process in self._processes:
            process.join(60 if politely else 0)
            process.kill()
            process.join()
        return [process.exitcode for process in self._processes]


class Pools:
    def __init__(self, device_type, backend=None):
        self._setup = device_type, backend
        self._pools = {}

    def run(self, world, function, /, **arguments):
        """Returns each rank's result of function(rank, **arguments)."""
        # Frameworks keep state in their processes, so a test module may name a pool in POOL,
        # and give it an ENVIRONMENT.
        module = sys.modules[function.__module__]
        key = (getattr(module, "POOL", None), world)
        if key not in self._pools:
            fresh = key[0] is not None or self._setup[0] == "cuda"
            context = multiprocessing.get_context("spawn") if fresh else _forking_context()
            self._pools[key] = Pool(
                context, world, *self._setup, getattr(module, "ENVIRONMENT", {})
            )
        try:
            return self._pools[key].run(function, arguments)
        except BaseException:
            self._pools.pop(key).close(politely=False)
            raise

    def close(self, keep=()):
        """`keep`: names of pools. Each Gloo group polls, so one with many is not kept either."""
        over = [
            self._pools.pop(key)
            for key, pool in list(self._pools.items())
            if key[0] not in keep or max(pool.run(_count_groups, {})) > GROUPS_WORTH_A_RESTART
        ]
        codes = [code for pool in over for code in pool.close(politely=True)]
        assert not any(codes), f"ranks did not exit cleanly: {codes}"


def on_ranks(*worlds):
    """Runs a test, whose first argument is a Rank, on every rank of worlds of these sizes."""

    def decorate(body):
        @functools.wraps(body)
        def test(pools, world, **arguments):
            pools.run(world, body, **arguments)

        own = list(inspect.signature(body).parameters.values())[1:]
        fixtures = [
            inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for n in ("pools", "world")
        ]
        test.__signature__ = inspect.Signature(fixtures + own)
        test.body = body
        return pytest.mark.parametrize("world", worlds)(test)

    return decorate
