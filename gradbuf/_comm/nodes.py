"""Which ranks share a node, and how many bytes each wire sends out of one."""

from __future__ import annotations

import contextlib
import math
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


def identity() -> str:
    """Equal for the ranks that NCCL takes to be on one node."""
    if claimed := os.environ.get("NCCL_HOSTID"):
        return claimed
    # Containers on different nodes may have the same name.
    with contextlib.suppress(OSError):
        return socket.gethostname() + Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname()


@dataclass(frozen=True)
class Placement:
    """Ranks are numbered within their process group."""

    nodes: tuple[tuple[int, ...], ...]
    team_size: int
    """A team is ranks of one node that sum in fp32 first. It is the node, if all are equal."""

    @staticmethod
    def of(identities: Sequence[str], can_form_teams: bool = True) -> Placement:
        by_identity: dict[str, list[int]] = {}
        for rank, name in enumerate(identities):
            by_identity.setdefault(name, []).append(rank)
        nodes = tuple(map(tuple, by_identity.values()))
        in_teams = can_form_teams and len(nodes) > 1
        return Placement(nodes, math.gcd(*map(len, nodes)) if in_teams else 1)

    @property
    def teams(self) -> list[tuple[int, ...]]:
        size = self.team_size
        return [node[i : i + size] for node in self.nodes for i in range(0, len(node), size)]

    @property
    def peers(self) -> list[tuple[int, ...]]:
        """For each index in a team, the rank of every team that has it."""
        return list(zip(*self.teams, strict=True))

    def bytes_leaving(self, narrow: bool, sharded: bool) -> float:
        """The most that any node sends to the others, for each element of a bucket.

        A reduce-scatter or an all-gather counts as a ring that passes through each node once.
        """
        if len(self.nodes) == 1:
            return 0.0
        world = sum(map(len, self.nodes))
        if not narrow:
            return (4 if sharded else 8) * (1 - 1 / world)
        pairs = max(len(node) * (world - len(node)) for node in self.nodes) / self.team_size
        return 2 * pairs / world + (0 if sharded else 2 * (1 - self.team_size / world))

    @property
    def narrow_wire_saves(self) -> bool:
        """Whether 16 bits send fewer bytes than fp32, sharded or not: between nodes, if several."""
        if len(self.nodes) == 1:
            return len(self.nodes[0]) > 1
        return all(
            self.bytes_leaving(True, s) < self.bytes_leaving(False, s) for s in (True, False)
        )
