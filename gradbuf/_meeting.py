"""Lets the ranks compare notes through their store, before they have anything else in common."""

from __future__ import annotations

import itertools
import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from gradbuf import _store
from gradbuf._stall import name_ranks, patience

# How long rank 0, which may be hosting the store, stays for the others to read bad news.
_FAREWELL_SECONDS = 10.0


class Meeting:
    """Every rank of the group must make the same calls in the same order."""

    def __init__(
        self, store: dist.Store, rank: int, members: Sequence[int], timeout: float
    ) -> None:
        self._rank = rank
        self._members = members
        self._patience = patience(timeout)
        self._topics = itertools.count()
        # Counted in the store, which may outlive a process group of the same name.
        number = self._ask(store.add, f"gradbuf/meetings/{rank}", 1)
        self.store = dist.PrefixStore(f"gradbuf/{number}", store)

    def first_problem(self, problem: str | None) -> str | None:
        """Returns, on every rank, the problem of the lowest rank that has one."""
        topic = next(self._topics)
        reports = [f"{topic}/report/{rank}" for rank in range(len(self._members))]
        self._ask(self.store.set, reports[self._rank], problem or "")
        if self._rank == 0:
            self._require(reports, reports)
            found = self._ask(self.store.multi_get, reports)
            self._ask(self.store.set, f"{topic}/verdict", next(filter(None, found), ""))
        self._require([f"{topic}/verdict"], reports)
        verdict: str = self._ask(self.store.get, f"{topic}/verdict").decode()
        if verdict:
            reads = [f"{topic}/read/{rank}" for rank in range(len(self._members))]
            self._ask(self.store.set, reads[self._rank], "")
            if self._rank == 0:
                _store.appear(self.store, reads, _FAREWELL_SECONDS)
        return verdict or None

    def first_difference(self, facts: Sequence[str]) -> str | None:
        """Says, on every rank, where the lowest rank that differs from rank 0 first does."""
        key = f"{next(self._topics)}/facts"
        if self._rank == 0:
            self._ask(self.store.set, key, zlib.compress(json.dumps(facts).encode()))
        self._require([key], [key])
        expected = json.loads(zlib.decompress(self._ask(self.store.get, key)))
        pairs = itertools.zip_longest(expected, facts, fillvalue="nothing more")
        differences = (
            f"rank {self._members[0]} has {theirs}, but rank {self._members[self._rank]} has {ours}"
            for theirs, ours in pairs
            if theirs != ours
        )
        return self.first_problem(next(differences, None))

    def _ask(self, request: Callable[..., Any], *arguments: object) -> Any:
        return _store.ask(lambda: request(*arguments), self._patience)

    def _require(self, keys: list[str], key_by_rank: list[str]) -> None:
        def absent() -> list[int]:
            pairs = zip(self._members, key_by_rank, strict=False)
            return [member for member, key in pairs if not self.store.check([key])]

        if not _store.appear(self.store, keys, self._patience):
            key = f"{key_by_rank[0]}/absent"
            missing = self._ask(_store.look_up_once, self.store, key, absent, _FAREWELL_SECONDS)
            raise RuntimeError(
                f"gradbuf: waited {self._patience:.0f} s for "
                f"{name_ranks(missing or self._members[:1])}. Every rank of the group must wrap "
                "the same models, and register the same comm hooks, in the same order. A copy of a "
                "wrapper counts at its first forward, unless that is under torch.no_grad()."
            )
