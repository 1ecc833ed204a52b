"""Keeps AdamW's step counts in one vector, so that one kernel advances them all."""

from collections.abc import Sequence

import torch

from gradbuf import _C
from gradbuf.optim._binding import Binding
from gradbuf.optim._state import State
from gradbuf.optim._work import Work


class StepCounts:
    def __init__(self) -> None:
        self._vector = torch.empty(0, device="cpu")
        self._views: Sequence[torch.Tensor] = ()
        self._placements = b""
        # All of the optimizer's parameters, when the vector was made.
        self._made_for: Work | None = None
        # The last step's work, with its views.
        self._adopted: tuple[Work, list[torch.Tensor]] | None = None

    def adopt(
        self, binding: Binding, work: Work, states: list[State], device: torch.device
    ) -> torch.Tensor:
        """Returns the vector. Each state's "step" is then the element at its parameter's place."""
        # Parameters may have changed places, so old views must not be in the same vector as new.
        # A view whose `.data` was set, as in offloading, has left the vector.
        if self._made_for is not binding.work() or self._placements != _C.placements(self._views):
            self._allocate(binding, device)
        if self._adopted is None or self._adopted[0] is not work:
            self._adopted = work, [self._views[position] for position in work.positions]
        if not _C.same_objects(_C.entries(states, "step", None), views := self._adopted[1]):
            _move_in(states, views)
        return self._vector

    @torch.inference_mode(False)
    def _allocate(self, binding: Binding, device: torch.device) -> None:
        self._vector = torch.zeros(len(binding.params()), dtype=torch.float32, device=device)
        self._views = self._vector.unbind()
        self._placements = _C.placements(self._views)
        self._made_for, self._adopted = binding.work(), None


@torch.inference_mode(False)
def _move_in(states: Sequence[State], views: Sequence[torch.Tensor]) -> None:
    for state, view in zip(states, views, strict=True):
        if (count := state.get("step", 0)) is not view:
            on_device = torch.is_tensor(count) and count.device == view.device
            state["step"] = view.copy_(count) if on_device else view.fill_(float(count))
