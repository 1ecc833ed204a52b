"""The internals of torch's process groups: their settings, and groups that torch does not list."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

store_of = c10d._get_process_group_store
broadcast_coalesced = dist._broadcast_coalesced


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
    store: dist.Store, rank: int, size: int, connect_seconds: float, interface: object | None
) -> dist.ProcessGroup:
    settings: Any = timedelta(seconds=connect_seconds)
    if interface is not None:
        options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout, options._devices = settings, [interface]
        settings = options
    backend = dist.ProcessGroupGloo(store, rank, size, settings)
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    for device_type in dist.Backend.backend_capability[dist.Backend.GLOO]:
        group._register_backend(torch.device(device_type), gloo, backend)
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


def new_on_device(
    parent: dist.ProcessGroup,
    members: Sequence[int],
    device: torch.device,
    backend: str,
    store: dist.Store,
    purpose: str,
) -> dist.ProcessGroup:
    """torch makes it, so that it gets whatever this version attaches to a group."""
    # The options have the stream's priority, the limits on CTAs and the network's name.
    options = _options(parent, device)
    options = copy.copy(options) if hasattr(options, "__copy__") else None
    for setting, value in (("split_from", None), ("enable_reconfigure", False)):
        if hasattr(options, setting):
            setattr(options, setting, value)
    name = c10d.GroupName(f"{parent.group_name}:gradbuf-{purpose}")
    global_ranks = dist.get_process_group_ranks(parent)
    with _neither_split_nor_wrapped():
        group, _ = c10d._new_process_group_helper(
            len(members),
            members.index(parent.rank()),
            [global_ranks[member] for member in members],
            dist.Backend(f"{device.type}:{backend}"),
            store,
            name,
            backend_options=options,
            timeout=timedelta(seconds=timeout(parent)),
            device_id=device,
            group_desc=f"gradbuf {purpose}",
        )
    assert isinstance(group, dist.ProcessGroup)
    _unregister(group, name)
    return group


def forget(group: dist.ProcessGroup) -> None:
    """Call once a communicator of a device's library has ended."""
    # In newer versions of torch, this hook would keep the group.
    if remove_recorder := getattr(c10d, "_remove_flight_recorder_hook", None):
        remove_recorder(group)
