"""Makes communicators of gradbuf's own beside a process group, and says what a back end can do.

None is made by new_group(), which needs the whole world, and with local synchronization hangs when
ranks have made different numbers of groups. For the same reason none stays in torch's registry.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from gradbuf import _C, _devices
from gradbuf._comm import interfaces
from gradbuf._torch import c10d

# Under either, a device runs the collectives of all its communicators in the order of their launch.
_ONE_QUEUE = ("CUDA_DEVICE_MAX_CONNECTIONS", "NCCL_LAUNCH_ORDER_IMPLICIT")


def backend_names(group: dist.ProcessGroup) -> dict[str, str]:
    """By device type."""
    pairs = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
    return {device_type: name for device_type, name in pairs}


def abilities(name: str) -> _C.Abilities:
    # A back end that takes no CPU tensors is a device's own library, as NCCL is under any name.
    on_device = "cpu" not in dist.Backend.backend_capability.get(name, ["cpu"])
    gloo = name == dist.Backend.GLOO
    return _C.Abilities(waits_on_stream=on_device, polls=gloo, needs_own_routes=gloo)


def shares_one_queue(can: _C.Abilities) -> bool:
    return can.waits_on_stream and any(os.environ.get(name) == "1" for name in _ONE_QUEUE)


def new_gloo(
    parent: dist.ProcessGroup, members: Sequence[int], store: dist.Store, connect_seconds: float
) -> dist.ProcessGroup:
    """Collective over `members`, which are ranks within `parent`."""
    # A Gloo parent has shown that Gloo's own choice connects.
    proven = dist.Backend.GLOO in backend_names(parent).values()
    interface = None if proven else interfaces.gloo_device()
    rank = members.index(parent.rank())
    group = c10d.new_gloo(store, rank, len(members), connect_seconds, interface)
    group.set_timeout(timedelta(seconds=c10d.timeout(parent)))
    return group


def new_like(
    parent: dist.ProcessGroup,
    device: torch.device,
    store: dist.Store,
    purpose: str,
    members: Sequence[int] | None = None,
) -> dist.ProcessGroup | None:
    """Collective over `members`, by default all. Other members must give another `purpose`.

    None for back ends such as MPI, where only the whole world can make a group.
    """
    members = range(parent.size()) if members is None else members
    store = dist.PrefixStore(purpose, store)
    name = backend_names(parent)[device.type]
    if name == dist.Backend.GLOO:
        return new_gloo(parent, members, store, c10d.timeout(parent))
    if not abilities(name).waits_on_stream:
        return None
    group = c10d.new_on_device(parent, members, device, name, store, purpose)
    # The first collective connects, and blocks until all ranks come. That must not be in backward.
    with _devices.made_current(device):
        group.allreduce([torch.zeros(1, device=device)]).wait()
    return group


def end(groups: Sequence[dist.ProcessGroup], collectively: bool) -> None:
    """Ends communicators of a device's library. `collectively`: all of their ranks do, now."""
    if collectively:
        for group in groups:
            group.shutdown()
    else:
        _C.abort_together(groups)
    for group in groups:
        c10d.forget(group)
