"""Chooses the network interface for Gloo, where the user has set up only the device's library.

Gloo's own choice is the address of the node's name, which on many clusters is loopback.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist

# NCCL's order of preference when NCCL_SOCKET_IFNAME is not set, in that variable's syntax.
_USUAL = ("ib", "^docker,lo,virbr")


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """Prefixes with commas between them. A leading ^ excludes, and then = asks for whole names."""
    excluded, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    exact, parts = pattern.startswith("="), pattern.removeprefix("=").split(",")
    prefixes = tuple(part.split(":")[0] for part in parts if part)
    return [n for n in names if (n in prefixes if exact else n.startswith(prefixes)) != excluded]


def _running() -> list[str]:
    def is_down(name: str) -> bool:
        state = Path("/sys/class/net", name, "operstate")
        return state.exists() and state.read_text().strip() == "down"

    return [name for _, name in socket.if_nameindex() if not is_down(name)]


def _node_name_is_reachable() -> bool:
    try:
        address = socket.getaddrinfo(socket.gethostname(), None)[0][4][0]
    except OSError:
        return False
    return not ipaddress.ip_address(address).is_loopback


def candidates() -> list[str]:
    """Best first. None where Gloo's own choice will do."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return []
    if pattern := os.environ.get("NCCL_SOCKET_IFNAME"):
        return matching(pattern, _running())
    if _node_name_is_reachable():
        return []
    return [name for pattern in _USUAL for name in matching(pattern, _running())]


def gloo_device() -> dist.ProcessGroupGloo.Device | None:
    for name in candidates():
        # It raises for an interface that has no address.
        with contextlib.suppress(RuntimeError):
            return dist.ProcessGroupGloo.create_device(interface=name)
    return None
