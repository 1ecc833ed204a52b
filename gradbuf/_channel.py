"""gradbuf's own communicators beside a process group, shared by all wrappers on that group."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from gradbuf import _C, _stages
from gradbuf._meeting import Meeting
from gradbuf._stall import StallMonitor

_CPU = torch.device("cpu")
_BROADCAST_BYTES = 250 * 2**20
# How long to try Gloo beside another back end before doing without it.
_GLOO_CONNECT_SECONDS = 300.0

_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, Channel]]
_channels = weakref.WeakKeyDictionary()


def _backend_names(group: dist.ProcessGroup) -> dict[str, str]:
    pairs = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
    return {device_type: name for device_type, name in pairs}


def _timeout(group: dist.ProcessGroup) -> float:
    for device in group._device_types:
        options = getattr(_backend(group, device), "options", None)
        if options is not None:
            return float(options._timeout.total_seconds())
    return c10d.default_pg_timeout.total_seconds()


def _backend(group: dist.ProcessGroup, device: torch.device) -> Any:
    backend = group._get_backend(device)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the real one.
    return getattr(backend, "wrapped_pg", backend)


def check_group(group: dist.ProcessGroup, device: torch.device) -> None:
    if device.type not in _backend_names(group):
        raise ValueError(
            f"gradbuf: the model is on {device}, but the process group's back ends are "
            f"'{dist.get_backend_config(group)}'. Use NCCL for CUDA and Gloo for a CPU."
        )


def meet(group: dist.ProcessGroup) -> Meeting:
    if "fake" in _backend_names(group).values():
        raise ValueError("gradbuf: the 'fake' back end is not supported: its ranks cannot agree.")
    store = c10d._get_process_group_store(group)
    return Meeting(store, group.rank(), dist.get_process_group_ranks(group), _timeout(group))


# The groups are made by hand. new_group() needs the whole world, and with local synchronization it
# hangs when ranks have made different numbers of groups.
def _as_group(store: dist.Store, backend: Any, kind: Any, *device_types: str) -> dist.ProcessGroup:
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(kind)
    for device_type in device_types:
        group._register_backend(torch.device(device_type), kind, backend)
    return group


def _new_gloo(
    parent: dist.ProcessGroup, members: range, store: dist.Store, connect_seconds: float
) -> dist.ProcessGroup:
    backend = dist.ProcessGroupGloo(
        store, members.index(parent.rank()), len(members), timedelta(seconds=connect_seconds)
    )
    group = _as_group(store, backend, dist.ProcessGroup.BackendType.GLOO, "cpu", "cuda")
    group.set_timeout(timedelta(seconds=_timeout(parent)))
    return group


def _new_nccl(
    parent: dist.ProcessGroup, store: dist.Store, device: torch.device, name: str
) -> dist.ProcessGroup:
    inherited = _backend(parent, device).options
    options = dist.ProcessGroupNCCL.Options(inherited.is_high_priority_stream)
    options._timeout = inherited._timeout
    options.global_ranks_in_group = dist.get_process_group_ranks(parent)
    options.group_name = c10d.GroupName(f"{parent.group_name}:{name}")
    backend = dist.ProcessGroupNCCL(store, parent.rank(), parent.size(), options)
    group = _as_group(store, backend, dist.ProcessGroup.BackendType.NCCL, "cuda")
    _connect(group, torch.zeros(1, device=device))
    return group


def _connect(group: dist.ProcessGroup, zeros: torch.Tensor) -> None:
    # NCCL connects each of its algorithms at first use, and blocks until every rank is there.
    # Inside backward, that could be a rank that is waiting for us in another collective.
    with torch.cuda.device(zeros.device):
        group.allreduce([zeros]).wait()


def _new_like(
    parent: dist.ProcessGroup, device: torch.device, meeting: Meeting, name: str
) -> dist.ProcessGroup | None:
    store = dist.PrefixStore(name, meeting.store)
    backend = _backend_names(parent)[device.type]
    if backend == "gloo":
        return _new_gloo(parent, range(parent.size()), store, _timeout(parent))
    return _new_nccl(parent, store, device, name) if backend == "nccl" else None


def _connect_agreements(
    parent: dist.ProcessGroup, device: torch.device, meeting: Meeting
) -> tuple[list[dist.ProcessGroup], torch.device]:
    """Agreements go between hosts, since reading one from a GPU makes the host wait for it."""
    groups, problem = [], None
    stages = _stages.partners(parent.rank(), parent.size())
    try:
        seconds = min(_timeout(parent) / 2, _GLOO_CONNECT_SECONDS) / len(stages)
        for members in stages:
            store = dist.PrefixStore(f"agreements of {members}", meeting.store)
            groups.append(_new_gloo(parent, members, store, seconds))
    except Exception as error:
        problem = f"rank {dist.get_rank()}: {error}"
    problem = meeting.first_problem(problem)
    if problem is None:
        return groups, _CPU
    fallback = _new_like(parent, device, meeting, "agreements-on-device")
    if fallback is None:
        raise RuntimeError(f"gradbuf: Gloo cannot connect ({problem}). Set GLOO_SOCKET_IFNAME.")
    warnings.warn(
        f"gradbuf: Gloo cannot connect ({problem}), so each sync makes the host wait for the "
        "device. Set GLOO_SOCKET_IFNAME to an interface that all ranks reach.",
        RuntimeWarning,
        stacklevel=2,
    )
    return [fallback], device


class Channel:
    """A sequencer and its communicators. It holds no reference to a Gloo or NCCL parent group."""

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None) -> None:
        self.device = device
        self.rank, self.world = (0, 1) if group is None else (group.rank(), group.size())
        self.members = [0] if group is None else dist.get_process_group_ranks(group)
        self.parent = (lambda: None) if group is None else weakref.ref(group)
        self.buckets: dist.ProcessGroup | None = None
        self._owned: list[dist.ProcessGroup] = []
        if group is None:
            self.sequencer = _C.Sequencer(device)
            return
        meeting = meet(group)
        agreements, agreement_device = _connect_agreements(group, device, meeting)
        # Buckets leave at moments that differ by rank, so the user's own collectives inside
        # backward must not share their communicator.
        own = _new_like(group, device, meeting, "buckets")
        self.buckets = own or group
        self._owned = agreements if own is None else [*agreements, own]
        monitor = StallMonitor(
            dist.PrefixStore("waiting", meeting.store),
            self.rank,
            self.members,
            _timeout(group),
        )
        self.sequencer = _C.Sequencer(device, self.buckets, agreements, agreement_device, monitor)
        weakref.finalize(group, self._close, os.getpid())

    @staticmethod
    def of(group: dist.ProcessGroup | None, device: torch.device) -> Channel:
        """Collective the first time. A channel lives as long as its group, on every rank alike."""
        if group is None:
            return Channel(device, None)
        channels = _channels.setdefault(group, {})
        if device not in channels:
            channels[device] = Channel(device, group)
        return channels[device]

    @staticmethod
    def abort_failed_rounds(group: dist.ProcessGroup) -> None:
        for channel in _channels.get(group, {}).values():
            channel.sequencer.abort_failed_round()

    def warm_up(self, bucket_numels: Sequence[int], wire: torch.dtype, sharded: bool) -> None:
        """Sends what backward will, for the reason that _connect() gives."""
        if self.buckets is not None and self.buckets.name() == "nccl":
            for numel in sorted(set(bucket_numels) - {0}):
                self.sequencer.rehearse(
                    torch.zeros(numel, device=self.device, dtype=torch.float32), wire, sharded
                )

    def broadcast(self, tensors: Sequence[torch.Tensor], root: int) -> None:
        """Leaves version counters alone: a graph may have saved a tensor that is not changing."""
        if self.world == 1 or self.buckets is None:
            return
        targets = [tensor.data for tensor in tensors if tensor.numel() > 0]
        staged = [target.to(self.device) for target in targets]
        if staged:
            dist._broadcast_coalesced(self.buckets, staged, _BROADCAST_BYTES, root)
        for target, copy in zip(targets, staged, strict=True):
            if copy is not target:
                target.copy_(copy)

    def _close(self, pid: int) -> None:
        # A forked data loader has none of the communicators' threads.
        if os.getpid() != pid:
            return
        matched = self.sequencer.shut_down()
        for group in self._owned:
            if group.name() == "nccl":
                group.shutdown() if matched else group.abort()
        self._owned = []
        self.buckets = None
