"""Imports the tests of DDP that torch's wheel ships, and lets them take the CPU for each GPU."""

import contextlib
import functools
import importlib
import inspect
import os
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


def _is_gpu(value):
    return type(value) is int or (isinstance(value, (str, torch.device)) and "cuda" in str(value))


def _on_cpu(args, kwargs):
    """The arguments of a `to()`."""
    args = ["cpu" if index == 0 and _is_gpu(value) else value for index, value in enumerate(args)]
    return args, kwargs | ({"device": "cpu"} if _is_gpu(kwargs.get("device")) else {})


class _TensorsOnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        moved, kwargs = _on_cpu(args[1:], kwargs or {})
        if function is torch.Tensor.to:
            return function(args[0], *moved, **kwargs)
        return function(*args, **kwargs)


@contextlib.contextmanager
def gpus_as_cpu():
    kind = nn.parallel.DistributedDataParallel
    move, construct = nn.Module.to, kind.__init__

    def to(module, *args, **kwargs):
        args, kwargs = _on_cpu(args, kwargs)
        return move(module, *args, **kwargs)

    def without_devices(*args, **kwargs):
        given = inspect.signature(construct).bind(*args, **kwargs).arguments
        construct(**given | {"device_ids": None, "output_device": None})

    with (
        _TensorsOnCpu(),
        mock.patch.multiple(nn.Module, to=to, cuda=lambda module, device=None: module),
        mock.patch.multiple(torch.cuda, set_device=mock.Mock(), synchronize=mock.Mock()),
        mock.patch.object(torch.cuda, "current_device", lambda: 0),
        mock.patch.object(kind, "__init__", without_devices),
    ):
        yield


@functools.cache
def suite():
    """torch's module. It reads the environment, and applies its decorators, when it is imported."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE="2")
    helpers = importlib.import_module("torch.testing._internal.common_distributed")
    with mock.patch.multiple(
        helpers,
        skip_if_lt_x_gpu=lambda *args, **kwargs: lambda test: test,
        skip_if_no_gpu=lambda test: test,
        init_multigpu_helper=lambda world, backend: {rank: [rank] for rank in range(world)},
    ):
        return importlib.import_module("torch.testing._internal.distributed.distributed_test")


def tests_of_ddp():
    """Those that construct the class, themselves or through the suite's helpers."""
    base = suite().DistributedTest._DistTestBase
    sources = {
        name: inspect.getsource(f) for name, f in inspect.getmembers(base, inspect.isfunction)
    }
    found = {name for name, source in sources.items() if "DistributedDataParallel(" in source}
    while more := {
        name
        for name, source in sources.items()
        if name not in found and any(f"self.{callee}(" in source for callee in found)
    }:
        found |= more
    return sorted(name for name in found if name.startswith("test_"))


def run(name, rank):
    from torch.testing._internal.common_utils import TestCase

    class Case(TestCase, suite().DistributedTest._DistTestBase):
        def _barrier(self, *args, **kwargs):
            torch.distributed.barrier()

    case = Case(name)
    case.rank, case.world_size = rank.index, rank.world
    with gpus_as_cpu():
        getattr(case, name)()
