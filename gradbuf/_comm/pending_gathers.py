"""Makes whatever reads a weight wait for the gather that is still filling it.

Two guards are in place until then: the parameter's in weight_guards.py, and its module's in
call_guards.py.

On a GPU a wait orders one stream only, and any stream that has forked since the step may read next.
So the guards stay until the host knows that the gather is over, or until the next step.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import nn

from gradbuf import _C, _devices, _torch
from gradbuf._comm import weight_guards
from gradbuf._comm.call_guards import CallGuard

# In the order in which they were expected.
_unfinished: dict[Gather, None] = {}


class Gather:
    def __init__(
        self,
        owner: PendingGathers,
        transfer: Callable[[], _C.Transfer],
        params: Sequence[nn.Parameter],
        calls: Sequence[CallGuard],
    ) -> None:
        self.owner = owner
        self.transfer = transfer
        self.waited: set[torch.Stream] = set()
        self._params = params
        self._calls = calls
        self._device, self._index = owner.device, owner.device.index
        self._step_stream = _devices.current_stream(owner.device)
        # Recorded by the first stream that waited.
        self._over: torch.Event | None = None

    def await_here(self) -> None:
        """Orders the current stream after the gather. Ends its guards if it is known to be over."""
        over, ordered = self._over, self.waited
        if over and ordered and _torch.current_stream_of(self._index) in ordered:
            if self.owner.is_capturing() or not over.query():
                return
        with weight_guards.lock:
            self._wait_and_query()

    def _wait_and_query(self) -> None:
        if self not in _unfinished:
            return
        if not self.waited:
            self.owner.sequencer.wait(self.transfer())
            self._over = _devices.event_now(self._device)
        reader = _devices.current_stream(self._device)
        if reader is None or self._over is None:
            return self._end_guards()
        # A capture allows no query, and its stream has forked after the warm-up's wait.
        if self.owner.is_capturing():
            return
        if self._over.query():
            return self._end_guards()
        if self.waited and reader not in self.waited:
            reader.wait_event(self._over)
        self.waited.add(reader)

    def finish(self) -> None:
        with weight_guards.lock:
            if self not in _unfinished:
                return
            self._wait_and_query()
            # Later readers are not guarded, so the step's stream waits too, whoever asks.
            if self._over and self._step_stream and self._step_stream not in self.waited:
                self._step_stream.wait_event(self._over)
            self._end_guards()

    def _end_guards(self) -> None:
        if self in _unfinished:
            weight_guards.unguard(self._params)
            for call in self._calls:
                call.remove_if_idle()
            _unfinished.pop(self, None)


class PendingGathers:
    def __init__(self, sequencer: _C.Sequencer, device: torch.device) -> None:
        self.sequencer = sequencer
        self.device = device
        self.is_capturing = _devices.capture_check(device)
        # The other ranks still need this one's shards when it reaches the end of its program.
        # Registered now, so that it runs before the CommContext's earlier handler shuts it down.
        weakref.finalize(self, _await_at_exit, weakref.ref(self))

    def expect(
        self,
        transfer: Callable[[], _C.Transfer],
        params: Sequence[nn.Parameter] = (),
        calls: Sequence[CallGuard] = (),
    ) -> Gather:
        """Guards `params` and `calls`. `transfer` launches the gather if nothing has yet."""
        gather = Gather(self, transfer, params, calls)
        with weight_guards.lock:
            _unfinished[gather] = None
            for call in calls:
                call.install()
            weight_guards.guard(params, gather)
        return gather

    def unfinished(self) -> list[Gather]:
        return [gather for gather in list(_unfinished) if gather.owner is self]

    def await_all(self) -> None:
        for gather in self.unfinished():
            gather.finish()


def _await_at_exit(owner: weakref.ref[PendingGathers]) -> None:
    if (pending := owner()) is not None:
        pending.await_all()


def finish_gathers(sequencer: _C.Sequencer | None = None) -> None:
    """Those of one sequencer, or all."""
    for gather in list(_unfinished):
        if sequencer in (None, gather.owner.sequencer):
            gather.finish()


# A child has none of the threads that would finish a gather.
os.register_at_fork(before=finish_gathers)
