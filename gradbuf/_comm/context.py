"""gradbuf's own communicators beside a process group, shared by all wrappers on that group."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradbuf import _C, _devices
from gradbuf._comm import communicators, hierarchy, nodes, pending_gathers
from gradbuf._comm.rendezvous import Rendezvous, meet
from gradbuf._comm.stall import StallMonitor
from gradbuf._errors import warn
from gradbuf._torch import c10d

_CPU = torch.device("cpu")
_BROADCAST_BYTES = 250 * 2**20
_SENDABLE_BY_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.float32, 8: torch.int64}
_SENDABLE = {*_SENDABLE_BY_SIZE.values(), torch.bfloat16, torch.bool}
# How long to try Gloo beside another back end. The ranks have just met, so all are there.
_GLOO_CONNECT_SECONDS = 60.0
# How long a process that exits gives its last collectives, which other ranks may still need.
_DRAIN_SECONDS = 10.0

_contexts: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, CommContext]]
_contexts = weakref.WeakKeyDictionary()
# Sets of global ranks that Gloo could not connect, each with the reason.
_unreachable: dict[frozenset[int], str] = {}


def _as_sendable(tensor: torch.Tensor) -> torch.Tensor:
    """Views a dtype that not every back end knows, such as float8, as one that all do."""
    if tensor.dtype in _SENDABLE or tensor.element_size() not in _SENDABLE_BY_SIZE:
        return tensor
    return tensor.view(_SENDABLE_BY_SIZE[tensor.element_size()])


def check_group(group: dist.ProcessGroup, device: torch.device) -> None:
    if device.type not in communicators.backend_names(group):
        usual = dist.Backend.default_device_backend_map.get(device.type, "one that serves it")
        raise ValueError(
            f"gradbuf: the model is on {device}, but the process group's back ends are "
            f"'{dist.get_backend_config(group)}'. Use {usual} for this device."
        )


def _connect_cpus(
    parent: dist.ProcessGroup, rendezvous: Rendezvous
) -> list[dist.ProcessGroup] | str:
    """Returns a Gloo group for each level of the agreement's hierarchy, or why there is none."""
    members = frozenset(dist.get_process_group_ranks(parent))
    known = (reason for ranks, reason in _unreachable.items() if ranks <= members)
    if problem := rendezvous.first_problem(next(known, None)):
        return problem
    groups = []
    levels = hierarchy.partners(parent.rank(), parent.size())
    seconds = min(c10d.timeout(parent) / 2, _GLOO_CONNECT_SECONDS) / len(levels)
    try:
        for partners in levels:
            store = dist.PrefixStore(f"agreements of {partners}", rendezvous.store)
            groups.append(communicators.new_gloo(parent, partners, store, seconds))
    except Exception as error:
        problem = f"rank {dist.get_rank()}: {error}"
    if problem := rendezvous.first_problem(problem):
        _unreachable[members] = problem
    return problem or groups


def _connect_devices(
    parent: dist.ProcessGroup, device: torch.device, rendezvous: Rendezvous, problem: str
) -> dist.ProcessGroup:
    group = communicators.new_like(parent, device, rendezvous.store, "agreements")
    if group is None:
        raise RuntimeError(f"gradbuf: Gloo cannot connect ({problem}). Set GLOO_SOCKET_IFNAME.")
    warn(
        f"Gloo cannot connect ({problem}), so each sync makes the host wait for the "
        "device, and a backward that leaves out one of this group's wrappers overlaps nothing. "
        "Set GLOO_SOCKET_IFNAME to an interface that all ranks reach."
    )
    return group


@functools.cache
def _end_with_parents() -> None:
    """torch has no hook for the end of a group, but ends each through one of these two methods.

    Our communicators end first: the parent's abort may wait for the device, and so for a bucket.
    The replacements must keep these names, or pybind11 would take them for a subclass's overrides.
    """
    groups: Any = dist.ProcessGroup
    real_shutdown, real_abort = groups.shutdown, groups.abort

    def shutdown(self: dist.ProcessGroup) -> None:
        for comm in _contexts.pop(self, {}).values():
            comm.shut_down()
        real_shutdown(self)

    def abort(self: dist.ProcessGroup) -> None:
        contexts = _contexts.pop(self, {}).values()
        for comm in contexts:
            comm.abort()
        real_abort(self)
        for comm in contexts:
            comm.disconnect_soon()

    groups.shutdown, groups.abort = shutdown, abort


class CommContext:
    """The sequencer and the communicators for one of the user's groups, the parent, and one device.

    It does not keep the parent alive, unless the back end forces it to use the parent for buckets.
    """

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None) -> None:
        self.device = device
        self.rank, self.world = (0, 1) if group is None else (group.rank(), group.size())
        self.members = [0] if group is None else dist.get_process_group_ranks(group)
        self.parent = (lambda: None) if group is None else weakref.ref(group)
        self.buckets: dist.ProcessGroup | None = None
        self._owned: list[dist.ProcessGroup] = []
        # Those of `_owned` that a device's library runs.
        self._on_device: list[dist.ProcessGroup] = []
        self._monitor: StallMonitor | None = None
        # Whether a device's library, such as NCCL, reduces the buckets.
        self.on_device = False
        self._placement: nodes.Placement | None = None
        self._nodes_connected = False
        self.one_queue = False
        if group is None:
            self.sequencer = _C.Sequencer(device)
        else:
            self._connect(group)
            _end_with_parents()
            weakref.finalize(group, self._close_alone, os.getpid())

    def _connect(self, group: dist.ProcessGroup) -> None:
        rendezvous = meet(group, "wrap its model")
        can = communicators.abilities(communicators.backend_names(group)[self.device.type])
        # Agreements travel as CPU tensors, since reading one from a GPU makes the host wait.
        cpus = _connect_cpus(group, rendezvous)
        on_cpus = not isinstance(cpus, str)
        if isinstance(cpus, str):
            agreements = [_connect_devices(group, self.device, rendezvous, cpus)]
        else:
            agreements = cpus
        # Buckets are launched at moments that differ by rank, so the user's own collectives inside
        # backward must not share their communicator.
        own = communicators.new_like(group, self.device, rendezvous.store, "buckets")
        self.buckets = own or group
        self._owned = agreements if own is None else [*agreements, own]
        self.on_device = can.waits_on_stream
        if self.on_device:
            self._on_device = self._owned[-1:] if on_cpus else list(self._owned)
        one_queue = rendezvous.first_problem("one" if communicators.shares_one_queue(can) else None)
        self.one_queue = bool(one_queue)
        store = dist.PrefixStore("waiting", rendezvous.store)
        self._monitor = StallMonitor(store, self.rank, self.members, c10d.timeout(group))
        self.sequencer = _C.Sequencer(
            self.device,
            self.buckets,
            can,
            agreements,
            communicators.abilities(dist.Backend.GLOO) if on_cpus else can,
            _CPU if on_cpus else self.device,
            bool(one_queue) and self.world > 1,
            self._monitor,
        )

    @staticmethod
    def of(group: dist.ProcessGroup | None, device: torch.device) -> CommContext:
        """Collective the first time. A context lives as long as its group, on every rank alike."""
        if group is None:
            return CommContext(device, None)
        contexts = _contexts.setdefault(group, {})
        if device not in contexts:
            contexts[device] = CommContext(device, group)
        return contexts[device]

    @staticmethod
    def abort_failed_syncs(group: dist.ProcessGroup) -> None:
        for comm in _contexts.get(group, {}).values():
            comm.sequencer.abort_failed_sync()

    def follow_timeout(self) -> None:
        """torch tells nobody when a group's timeout is changed."""
        parent, monitor = self.parent(), self._monitor
        if parent is None or monitor is None or not self._owned:
            return
        if (seconds := c10d.timeout(parent)) != monitor.timeout:
            monitor.timeout = seconds
            for group in self._owned:
                group.set_timeout(timedelta(seconds=seconds))

    def meet(self, call: str) -> Rendezvous:
        return meet(self.parent(), call)

    def placement(self) -> nodes.Placement:
        """Collective the first time."""
        if self._placement is None:
            identities = self.meet("wrap its model").gather(nodes.identity())
            self._placement = nodes.Placement.of(identities, self.buckets is not self.parent())
        return self._placement

    def connect_nodes(self) -> None:
        """Collective the first time. From then on a 16-bit wire sums within each node first."""
        placement, parent = self.placement(), self.parent()
        if self._nodes_connected or placement.team_size == 1 or parent is None:
            return
        self.follow_timeout()
        rendezvous = self.meet("connect the ranks of its node")
        with rendezvous.raising_together():
            team = self._connect_part(parent, placement.teams, rendezvous.store, "team")
            peers = self._connect_part(parent, placement.peers, rendezvous.store, "peers")
        ranks_by_index = torch.tensor(placement.peers, device=_CPU).flatten().to(self.device)
        self.sequencer.connect_nodes(team, peers, ranks_by_index)
        self._nodes_connected = True

    def _connect_part(
        self,
        parent: dist.ProcessGroup,
        parts: Sequence[Sequence[int]],
        store: dist.Store,
        kind: str,
    ) -> dist.ProcessGroup:
        members = next(part for part in parts if self.rank in part)
        group = communicators.new_like(parent, self.device, store, f"{kind}-{members[0]}", members)
        assert group is not None
        self._owned.append(group)
        if self.on_device:
            self._on_device.append(group)
        return group

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Collective. Sums in place over the ranks, and waits for the result."""
        self.sequencer.wait(self.sequencer.sum(tensor))
        return tensor

    def broadcast(self, tensors: Sequence[torch.Tensor], root: int) -> None:
        """Leaves version counters alone: a graph may have saved a tensor that is not changing."""
        if self.world == 1:
            return
        if self.buckets is None:
            raise RuntimeError("gradbuf: the wrapper's process group has been destroyed.")
        targets = [_as_sendable(tensor.data) for tensor in tensors if tensor.numel() > 0]
        on_device = [target.to(self.device) for target in targets]
        if on_device:
            c10d.broadcast_coalesced(self.buckets, on_device, _BROADCAST_BYTES, root)
        for target, copy in zip(targets, on_device, strict=True):
            if copy is not target:
                target.copy_(copy)

    def _disconnect(self) -> tuple[bool, list[dist.ProcessGroup]]:
        """Closes the Gloo connections, which tells the ranks that wait for this one.

        Returns whether all collectives were matched, and the communicators that are left.
        """
        matched = self.sequencer.disconnect()
        remaining, self._on_device, self._owned, self.buckets = self._on_device, [], [], None
        return matched, remaining

    def shut_down(self) -> None:
        """Collective, as the parent's own shutdown is."""
        # A gather that has failed is reported to whoever reads its weights.
        with contextlib.suppress(RuntimeError):
            pending_gathers.finish_gathers(self.sequencer)
        matched, remaining = self._disconnect()
        communicators.end(remaining, collectively=matched)

    def abort(self) -> None:
        """From any thread. Makes one that waits in a sync raise."""
        assert self._monitor is not None
        self._monitor.aborted = True
        remaining, self._on_device = self._on_device, []
        communicators.end(remaining, collectively=False)

    def disconnect_soon(self) -> None:
        """A thread that waits in a comm hook may keep the sequencer's lock until the timeout."""
        thread = threading.Thread(target=self._disconnect, daemon=True)
        thread.start()
        thread.join(1)

    def _close_alone(self, pid: int) -> None:
        """At exit. The other ranks may be anywhere, so nothing here is collective."""
        # A forked data loader has none of the communicators' threads.
        if os.getpid() != pid:
            return
        matched, remaining = self._disconnect()
        self.sequencer.shut_down()
        if matched and remaining and (last := _devices.event_now(self.device)) is not None:
            deadline = time.monotonic() + _DRAIN_SECONDS
            while not last.query() and time.monotonic() < deadline:
                time.sleep(0.002)
        communicators.end(remaining, collectively=False)
