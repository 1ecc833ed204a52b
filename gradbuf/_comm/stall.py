"""Turns a sync that does not finish into an error that names the missing ranks."""

import contextlib
import contextvars
import functools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NoReturn

import torch.distributed as dist

from gradbuf._comm import store_requests
from gradbuf._errors import name_ranks

# A rank that has waited this long says so in the store. Quicker syncs never touch it.
_SIGN_IN_SECONDS = 0.5
_GRACE_SECONDS = 2.0
_REQUEST_SECONDS = 0.002

_call: contextvars.ContextVar[str | None] = contextvars.ContextVar("call", default=None)


@contextlib.contextmanager
def during(call: str) -> Iterator[None]:
    """Names what the other ranks must call for a wait in the block to end."""
    token = _call.set(call)
    try:
        yield
    finally:
        _call.reset(token)


def patience(timeout: float) -> float:
    """Less than the group's timeout, at which NCCL's watchdog ends the process unexplained."""
    return timeout - min(timeout / 3, 60.0)


class StallMonitor:
    """The extension calls it while a sync waits. `members` are the group's global ranks."""

    def __init__(
        self, store: dist.Store, rank: int, members: Sequence[int], timeout: float
    ) -> None:
        self._store = store
        self._rank = rank
        self._members = members
        self.timeout = timeout
        self.aborted = False
        self._signed_in = 0
        self._signing_in: Future[None] | None = None

    def still_waiting(self, sync: int, seconds: float) -> None:
        if self.aborted or seconds > patience(self.timeout):
            self.failed(sync, f"no answer in {seconds:.0f} s")
        if seconds > _SIGN_IN_SECONDS:
            self._sign_in(sync)

    def failed(self, sync: int, cause: str) -> NoReturn:
        if self.aborted:
            raise RuntimeError("gradbuf: the process group was aborted during a sync.")
        raise RuntimeError(f"gradbuf: the gradient sync failed. {self._blame(sync)} ({cause})")

    def _sign_in(self, sync: int) -> None:
        """Does not wait: the sync may yet finish, and _blame() reports the store if it does not."""
        if self._signed_in != sync and (self._signing_in is None or self._signing_in.done()):
            self._signed_in = sync
            self._signing_in = store_requests.send(functools.partial(self._post, sync))

    def _post(self, sync: int) -> None:
        self._store.set(str(self._rank), str(sync))

    def _missing(self, sync: int, seconds: float) -> list[int]:
        """The others may have been told of the failure later than this rank, and get `seconds`."""
        deadline = time.monotonic() + seconds
        missing = list(range(len(self._members)))
        while missing and time.monotonic() < deadline:
            time.sleep(seconds / 20)
            # Adding nothing reads a key that may not be there.
            missing = [rank for rank in missing if self._store.add(str(rank), 0) < sync]
        return missing

    def _blame(self, sync: int) -> str:
        grace = min(_GRACE_SECONDS, self.timeout / 6)
        seconds = 1.5 * grace + _REQUEST_SECONDS * len(self._members)

        def find_missing() -> list[int] | None:
            self._post(sync)
            key, look_up = f"missing from {sync}", functools.partial(self._missing, sync, grace)
            return store_requests.look_up_once(self._store, key, look_up, seconds)

        try:
            missing = store_requests.ask(find_missing, seconds + grace / 2)
        except dist.DistError:
            return store_requests.GONE
        if missing is None:
            return "The rank that noticed first has not said who is missing, so look at its output."
        if not missing:
            return "Every rank had reached it, so one died in the middle or the network failed."
        who = name_ranks([self._members[rank] for rank in missing])
        if call := _call.get():
            return f"Missing: {who}. A missing rank has died, is stuck, or did not call {call}."
        return (
            f"Missing: {who}. A missing rank has died, is stuck, or skipped a backward() that the "
            "others synced. If ranks may skip one, call finish_grad_sync() on all; if their data "
            "ends at different steps, use join(). With shard_grads=True every backward syncs, so "
            "call finish_grad_sync() before any collective of your own."
        )
