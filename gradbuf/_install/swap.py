"""The constructor that install() gives to torch's class, which turns the instance into gradbuf's.

The class itself stays, so it does not matter who imported it earlier, or under what name.
"""

import atexit
import functools
import inspect
import os
import sys
import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradbuf._ddp.wrapper import DistributedDataParallel, engine_group_of
from gradbuf._engine import EngineGroup, make_report
from gradbuf._install.options import Options

_TORCHS = nn.parallel.DistributedDataParallel


@functools.cache
def _on_gradbuf(kind: type) -> type:
    """A program's own subclass keeps its methods, and their super() is gradbuf's wrapper."""
    if issubclass(kind, DistributedDataParallel):
        return kind
    if kind is _TORCHS:
        return DistributedDataParallel

    def reduce(self: DistributedDataParallel, protocol: int) -> tuple[Any, ...]:
        return blank_instance, (kind,), self.__getstate__()

    members = {"__module__": kind.__module__, "__reduce_ex__": reduce}
    return type(kind.__name__, (kind, DistributedDataParallel), members)


def blank_instance(kind: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_on_gradbuf(kind))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@functools.cache
def _announce(options: str) -> None:
    _say(f"gradbuf: running in place of torch's DistributedDataParallel{options}")


def _report_at_the_end(group: EngineGroup) -> None:
    held, owner = weakref.ref(group), (os.getpid(), threading.get_ident())

    def report() -> None:
        # The collector may close a wrapper on a thread for which a sync is waiting.
        if (live := held()) and not live.closed and (os.getpid(), threading.get_ident()) == owner:
            _say(str(make_report(live.engines)))

    group.before_close = report
    atexit.register(report)


@functools.wraps(_TORCHS.__init__, assigned=())
def construct(self: Any, *args: Any, **kwargs: Any) -> None:
    options = Options.exported()
    bound = inspect.signature(DistributedDataParallel.__init__).bind(self, *args, **kwargs)
    self.__class__ = _on_gradbuf(self.__class__)
    DistributedDataParallel.__init__(**bound.arguments | options.keywords())
    if self.device.type != "cpu":
        # Lightning constructs on a side stream, for which training does not wait.
        torch.accelerator.current_stream(self.device).synchronize()
    if not dist.is_initialized() or dist.get_rank() == 0:
        _announce("".join(f", {name}={value}" for name, value in options.given.items()))
        if options.report:
            _report_at_the_end(engine_group_of(self))
