"""Compares the ranks and spreads their errors through the group's store, with no collective."""

import contextlib
import itertools
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from gradbuf._comm import communicators, store_requests
from gradbuf._comm.stall import patience
from gradbuf._errors import cause_of, name_ranks
from gradbuf._torch import c10d

# How long rank 0, which may be running the store, stays for the others to read the outcome.
_FAREWELL_SECONDS = 10.0

_timeouts = itertools.count()

# Makes the outcome from what each rank has reported.
_Combine = Callable[[Sequence[str | None]], Any]


def _first(reports: Sequence[str | None]) -> str | None:
    return next(filter(None, reports), None)


class Rendezvous:
    """Every rank of the group must be in `call`, and ask equally often.

    For each question, rank 0 posts its fingerprint, the others report, and rank 0 posts the
    outcome. Each key is then deleted by its writer.
    """

    def __init__(
        self, store: dist.Store, rank: int, members: Sequence[int], timeout: float, call: str
    ) -> None:
        self._rank = rank
        self._members = members
        self._call = call
        self._patience = patience(timeout)
        self._question = 0
        # Counted in the store, which may outlive a process group of the same name.
        self._count = lambda step: self._ask(store.add, f"gradbuf/rendezvous/{rank}", step)
        self.store = dist.PrefixStore(f"gradbuf/{self._count(1)}", store)

    def first_problem(self, problem: str | None) -> str | None:
        """Returns, on every rank, the problem of the lowest rank that has one."""
        return self._exchange(problem, None, _first)

    def first_difference(self, fingerprint: Sequence[str]) -> str | None:
        """Says, on every rank, where the lowest rank that differs from rank 0 first does."""
        return self._exchange(None, fingerprint, _first)

    def gather(self, value: str) -> list[str]:
        """Returns, on every rank, the values of all ranks."""
        return self._exchange(value, None, list)

    @contextlib.contextmanager
    def raising_together(self) -> Iterator[None]:
        """If the block raises on any rank, all raise."""
        try:
            yield
        except Exception as error:
            cause = cause_of(error)
            # The block's own error says more than that others did not come.
            with contextlib.suppress(RuntimeError):
                self.first_problem(f"rank {self._members[self._rank]} cannot {self._call}: {cause}")
            raise
        if problem := self.first_problem(None):
            raise RuntimeError(f"gradbuf: {problem}")

    def _exchange(
        self, own: str | None, fingerprint: Sequence[str] | None, combine: _Combine
    ) -> Any:
        if len(self._members) == 1:
            return combine([own])
        mix_up, outcome = (
            self._follow(own, fingerprint) if self._rank else self._lead(own, fingerprint, combine)
        )
        self._question += 1
        if mix_up:
            raise RuntimeError(f"gradbuf: {mix_up}. All ranks make these calls in one order.")
        return outcome

    def _lead(
        self, own: str | None, fingerprint: Sequence[str] | None, combine: _Combine
    ) -> list[Any]:
        self._post("fingerprint", fingerprint)
        reports = [self._key(f"report/{rank}") for rank in range(1, len(self._members))]
        self._require(reports, own="fingerprint")
        calls, theirs = zip(*map(_decode, self._ask(self.store.multi_get, reports)), strict=True)
        mix_ups = (
            f"rank {self._members[0]} came to {self._call}, but rank {member} to {call}"
            for member, call in zip(self._members[1:], calls, strict=True)
            if call != self._call
        )
        outcome = [next(mix_ups, None), combine([own, *theirs])]
        self._post("outcome", outcome)
        if store_requests.appear(self.store, [self._key("all have read")], _FAREWELL_SECONDS):
            self._delete("fingerprint", "outcome", "readers", "all have read")
        return outcome

    def _follow(self, problem: str | None, fingerprint: Sequence[str] | None) -> list[Any]:
        report = f"report/{self._rank}"
        self._require([self._key("fingerprint")])
        expected = self._read("fingerprint")
        if fingerprint is not None and expected is not None:
            problem = self._difference(expected, fingerprint)
        self._post(report, [self._call, problem])
        self._require([self._key("outcome")], own=report)
        outcome: list[Any] = self._read("outcome")
        self._delete(report)
        if self._ask(self.store.add, self._key("readers"), 1) == len(self._members) - 1:
            self._post("all have read", None)
        return outcome

    def _difference(self, expected: Sequence[str], fingerprint: Sequence[str]) -> str | None:
        first, me = self._members[0], self._members[self._rank]
        pairs = itertools.zip_longest(expected, fingerprint, fillvalue="nothing more")
        found = (f"rank {first} has {a}, but rank {me} has {b}" for a, b in pairs if a != b)
        return next(found, None)

    def _key(self, name: str) -> str:
        return f"{self._question}/{name}"

    def _ask(self, request: Callable[..., Any], *arguments: object) -> Any:
        return store_requests.ask(lambda: request(*arguments), self._patience)

    def _post(self, name: str, value: object) -> None:
        self._ask(self.store.set, self._key(name), zlib.compress(json.dumps(value).encode()))

    def _read(self, name: str) -> Any:
        return _decode(self._ask(self.store.get, self._key(name)))

    def _delete(self, *names: str) -> None:
        self._ask(lambda: [self.store.delete_key(self._key(name)) for name in names])

    def _absent(self) -> list[int]:
        if not self.store.check([self._key("fingerprint")]):
            return []
        others = enumerate(self._members[1:], 1)
        return [m for rank, m in others if not self.store.check([self._key(f"report/{rank}")])]

    def _require(self, keys: list[str], own: str | None = None) -> None:
        """Waits for the keys, or names the absent ranks. `own` is what this rank has posted."""
        if store_requests.appear(self.store, keys, self._patience):
            return
        missing = None
        if own is not None:
            key = self._key(f"absent/{self._call}/{next(_timeouts)}")
            look_up = self.store, key, self._absent, _FAREWELL_SECONDS
            missing = self._ask(store_requests.look_up_once, *look_up)
        self._delete(*filter(None, [own]))
        if self._question == 0:
            # The missing ranks have not counted this rendezvous, and the next must pair again.
            self._count(-1)
        raise RuntimeError(
            f"gradbuf: waited {self._patience:.0f} s for "
            f"{name_ranks(missing or self._members[:1])}. Every rank of the group must "
            f"{self._call}, at the same point of the program."
        )


class _Alone(Rendezvous):
    def __init__(self, call: str) -> None:
        self._rank, self._members, self._call = 0, [0], call


def meet(group: dist.ProcessGroup | None, call: str) -> Rendezvous:
    """`call` completes "Every rank must ...", as "call save_checkpoint()" does."""
    if group is None:
        return _Alone(call)
    if "fake" in communicators.backend_names(group).values():
        raise ValueError("gradbuf: the 'fake' back end is not supported: its ranks cannot agree.")
    members = dist.get_process_group_ranks(group)
    return Rendezvous(c10d.store_of(group), group.rank(), members, c10d.timeout(group), call)


def _decode(value: bytes) -> Any:
    return json.loads(zlib.decompress(value))
