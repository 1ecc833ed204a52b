"""Turns a sync that does not finish into an error that names the missing ranks."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NoReturn

import torch.distributed as dist

# A rank that has waited this long says so in the store. Quicker syncs never touch it.
_SIGN_IN_SECONDS = 0.5
_GRACE_SECONDS = 2.0


def patience(timeout: float) -> float:
    """Less than the group's timeout, at which NCCL's watchdog ends the process unexplained."""
    return timeout - min(timeout / 3, 60.0)


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


class StallMonitor:
    """Called by csrc/link.cpp. `members` are the group's global ranks."""

    def __init__(
        self, store: dist.Store, rank: int, members: Sequence[int], timeout: float
    ) -> None:
        self._store = store
        self._rank = rank
        self._members = members
        self._patience = patience(timeout)
        self._grace = min(_GRACE_SECONDS, timeout / 6)
        self._signed_in = 0

    def still_waiting(self, round: int, seconds: float) -> None:
        if seconds > self._patience:
            self.failed(round, f"no answer in {seconds:.0f} s")
        if seconds > _SIGN_IN_SECONDS:
            self._sign_in(round)

    def failed(self, round: int, cause: str) -> NoReturn:
        raise RuntimeError(f"gradbuf: the gradient sync failed. {self._blame(round)} ({cause})")

    def _sign_in(self, round: int) -> None:
        if self._signed_in != round:
            self._signed_in = round
            try:
                self._store.set(str(self._rank), str(round))
            except dist.DistError:
                pass  # The sync may yet finish, and _blame() reports the store if it does not.

    def _reached(self, rank: int, round: int) -> bool:
        return self._store.check([str(rank)]) and int(self._store.get(str(rank))) >= round

    def _blame(self, round: int) -> str:
        self._sign_in(round)
        # The others may have been told of the failure later than this rank.
        deadline = time.monotonic() + self._grace
        missing = list(range(len(self._members)))
        try:
            while missing and time.monotonic() < deadline:
                time.sleep(self._grace / 20)
                missing = [rank for rank in missing if not self._reached(rank, round)]
        except dist.DistError:
            return (
                "The store is gone too. Unless the launcher hosts it, rank 0 does and has exited, "
                "so look at its output."
            )
        if not missing:
            return "Every rank had reached it, so one died in the middle or the network failed."
        return (
            f"Missing: {name_ranks([self._members[rank] for rank in missing])}. A missing rank has "
            "died, is stuck, or skipped a backward that the others synced. If ranks may skip one, "
            "call finish_grad_sync() on all; if their data ends at different steps, use join()."
        )
