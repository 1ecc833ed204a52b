"""Runs torch's communication hooks on gradbuf's buckets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gradbuf import _torch
from gradbuf._comm.context import CommContext

Hook = Callable[[Any, "dist.GradBucket"], "torch.futures.Future[torch.Tensor]"]


class HookedReduction:
    """A bucket in the hands of a comm hook. The extension polls it and waits for it."""

    def __init__(self, future: torch.futures.Future[torch.Tensor]) -> None:
        self._future = future

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> torch.Tensor:
        result = self._future.wait()
        if isinstance(result, (list, tuple)) and len(result) == 1:
            result = result[0]
        if not isinstance(result, torch.Tensor):
            raise TypeError(f"gradbuf: the comm hook's future holds {result!r}, not a tensor.")
        return result


class CommHook:
    def __init__(self, state: Any, hook: Hook, comm: CommContext) -> None:
        if not callable(hook):
            raise TypeError(f"gradbuf: the comm hook must be callable, and {hook!r} is not.")
        self.name = str(getattr(hook, "__qualname__", type(hook).__qualname__))
        self._state = state
        self._hook = hook
        self._comm = comm
        # torch's own hooks are moved to the buckets' communicator, where collectives that the
        # model makes inside backward cannot come between them.
        self._stock = getattr(hook, "__module__", "").startswith("torch.distributed.algorithms")

    def _means_our_group(self, group: object) -> bool:
        named = dist.group.WORLD if group is None else group
        return self._stock and named is not None and named is self._comm.parent()

    def _call(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        state = self._state
        if self._means_our_group(state):
            return self._hook(self._comm.buckets, bucket)
        if not self._means_our_group(getattr(state, "process_group", state)):
            return self._hook(state, bucket)
        named, state.process_group = state.process_group, self._comm.buckets
        try:
            return self._hook(state, bucket)
        finally:
            state.process_group = named

    def run(self, bucket: dist.GradBucket) -> HookedReduction:
        future = self._call(bucket)
        if not isinstance(future, _torch.Future):
            raise TypeError(
                f"gradbuf: the comm hook {self.name} returned {type(future).__name__}, "
                "not a torch.futures.Future."
            )
        return HookedReduction(future)
