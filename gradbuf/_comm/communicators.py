"""Makes communicators of gradbuf's own beside a process group, and says what a back end can do.

None is made by new_group(), which needs the whole world, and with local synchronization hangs when
ranks have made different numbers of groups. For the same reason none stays in torch's registry.
"""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from gradbuf import _C, _devices
from gradbuf._comm import interfaces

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


def _options(group: dist.ProcessGroup, device: torch.device) -> Any:
    backend = group._get_backend(device)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the real one.
    return getattr(getattr(backend, "wrapped_pg", backend), "options", None)


def timeout(group: dist.ProcessGroup) -> float:
    """As it is now, in seconds."""
    for device in group._device_types:
        if (options := _options(group, device)) is not None:
            return float(options._timeout.total_seconds())
    return c10d.default_pg_timeout.total_seconds()


def new_gloo(
    parent: dist.ProcessGroup, members: range, store: dist.Store, connect_seconds: float
) -> dist.ProcessGroup:
    """Collective over `members`, which are ranks within `parent`."""
    settings: Any = timedelta(seconds=connect_seconds)
    # A Gloo parent has shown that Gloo's own choice connects.
    proven = dist.Backend.GLOO in backend_names(parent).values()
    if not proven and (interface := interfaces.gloo_device()) is not None:
        options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout, options._devices = settings, [interface]
        settings = options
    backend = dist.ProcessGroupGloo(store, members.index(parent.rank()), len(members), settings)
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    for device_type in dist.Backend.backend_capability[dist.Backend.GLOO]:
        group._register_backend(
            torch.device(device_type), dist.ProcessGroup.BackendType.GLOO, backend
        )
    group.set_timeout(timedelta(seconds=timeout(parent)))
    return group


@contextlib.contextmanager
def _neither_split_nor_wrapped() -> Iterator[None]:
    """A split is collective over the world, and the debug wrapper blocks in each collective."""
    world: Any = dist.group.WORLD
    bound, level = world.bound_device_id, dist.get_debug_level()
    world.bound_device_id = None
    dist.set_debug_level(dist.DebugLevel.OFF)
    try:
        yield
    finally:
        world.bound_device_id = bound
        dist.set_debug_level(level)


def _unregister(group: dist.ProcessGroup, name: c10d.GroupName) -> None:
    world = c10d._world
    for table in (world.pg_map, world.pg_names, world.pg_backend_config):
        del table[group]
    del world.tags_to_pg[world.pg_to_tag.pop(group)]
    world.tags_to_pg[""].remove(group)
    c10d._unregister_process_group(name)


def _new_on_device(
    parent: dist.ProcessGroup, device: torch.device, store: dist.Store, purpose: str
) -> dist.ProcessGroup:
    """torch makes it, so that it gets whatever this version attaches to a group."""
    # They have the stream's priority, the limits on CTAs and the network's name.
    options = _options(parent, device)
    options = copy.copy(options) if hasattr(options, "__copy__") else None
    for setting, value in (("split_from", None), ("enable_reconfigure", False)):
        if hasattr(options, setting):
            setattr(options, setting, value)
    name = c10d.GroupName(f"{parent.group_name}:gradbuf-{purpose}")
    with _neither_split_nor_wrapped():
        group, _ = c10d._new_process_group_helper(
            parent.size(),
            parent.rank(),
            dist.get_process_group_ranks(parent),
            dist.Backend(f"{device.type}:{backend_names(parent)[device.type]}"),
            store,
            name,
            backend_options=options,
            timeout=timedelta(seconds=timeout(parent)),
            device_id=device,
            group_desc=f"gradbuf {purpose}",
        )
    assert isinstance(group, dist.ProcessGroup)
    _unregister(group, name)
    # Connects now, for the reason that Reducer::rehearse() gives.
    with _devices.made_current(device):
        group.allreduce([torch.zeros(1, device=device)]).wait()
    return group


def end(group: dist.ProcessGroup, together: bool) -> None:
    """Ends a communicator of a device's library. `together`: all of its ranks do, now."""
    group.shutdown() if together else group.abort()
    # In newer versions of torch, this hook would keep the group.
    if remove_recorder := getattr(c10d, "_remove_flight_recorder_hook", None):
        remove_recorder(group)


def new_like(
    parent: dist.ProcessGroup, device: torch.device, store: dist.Store, purpose: str
) -> dist.ProcessGroup | None:
    """Collective. None for back ends such as MPI, where only the whole world can make a group."""
    store = dist.PrefixStore(purpose, store)
    name = backend_names(parent)[device.type]
    if name == dist.Backend.GLOO:
        return new_gloo(parent, range(parent.size()), store, timeout(parent))
    if abilities(name).waits_on_stream:
        return _new_on_device(parent, device, store, purpose)
    return None
