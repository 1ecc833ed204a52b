"""Each optimizer's last step on a wrapper, which tells whether its gradients are still unreduced.

A step that reduces is collective, so it goes only by evidence that all ranks have or none has.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

from torch.optim import Optimizer

from gradbuf import _C


class _Counts(NamedTuple):
    backwards: int
    other_syncs: int
    """The syncs that no stock optimizer's step has made."""
    syncs: int


class StepHistory:
    def __init__(self, reducer: _C.Reducer) -> None:
        self._reducer = reducer
        self._syncs_by_steps = 0
        self._last: weakref.WeakKeyDictionary[Optimizer, _Counts] = weakref.WeakKeyDictionary()
        # The optimizers whose latest gradients were assigned, and not made by a backward.
        self._assigning: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def _now(self) -> _Counts:
        syncs = self._reducer.syncs
        return _Counts(self._reducer.backwards, syncs - self._syncs_by_steps, syncs)

    def note(self, optimizer: Optimizer) -> None:
        self._last[optimizer] = self._now()

    def note_syncs(self, optimizer: Optimizer, count: int) -> None:
        """Records that this optimizer's own step has made `count` syncs."""
        self._syncs_by_steps += count
        self._assigning.add(optimizer)

    def on_present_gradients(self) -> list[Optimizer]:
        """The optimizers that have stepped since the last backward or sync."""
        now = self._now()
        return [optimizer for optimizer, then in self._last.items() if then == now]

    def owes_sync(self, optimizer: Optimizer, slots: list[int]) -> bool:
        """Whether the optimizer is about to use gradients that no backward has made.

        `slots` are those of its parameters. Gradients that the user edits after a backward, or sums
        under no_sync(), are left as they are.
        """
        if self._reducer.sync_next_backward:
            return True
        if not self._reducer.require_sync:
            return False
        grads = self._reducer.grads(slots)
        now, then = self._now(), self._last.get(optimizer)
        if then == now:
            # A rank that has nothing to assign this time must still take part.
            unreduced = grads.present and not grads.left_local
            return grads.assigned or unreduced or optimizer in self._assigning
        only_steps_synced = then is not None and then._replace(syncs=now.syncs) == now
        if not only_steps_synced:
            self._assigning.discard(optimizer)
        return grads.assigned or (only_steps_synced and grads.changed)
