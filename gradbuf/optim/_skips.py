"""Counts the steps that non-finite gradients made an optimizer skip, and warns of runs of them."""

import collections

import torch

from gradbuf._errors import warn
from gradbuf.kernels.decision_reference import Outcome
from gradbuf.kernels.uploads import upload
from gradbuf.optim._decision import StepDecision


class Skips:
    """The first skip in a row warns, and each tenfold run warns again."""

    def __init__(self, total: int, dynamic_scale: bool) -> None:
        self._first_warning = self._next_warning = 10 if dynamic_scale else 1
        # The skips in all, and in a row.
        self._counts = torch.tensor([total, 0], dtype=torch.float64, device="cpu")
        self._unread: collections.deque[StepDecision] = collections.deque()

    def expect_overflows(self) -> None:
        """A dynamic scale finds its level by overflowing."""
        self._first_warning = 10
        self._next_warning = max(self._next_warning, 10)

    @property
    def total(self) -> int:
        # It may be asked for on another stream than the step's.
        return int(self._unread[-1].read(Outcome.SKIPS) if self._unread else self._counts[0])

    def counts_on(self, device: torch.device) -> torch.Tensor:
        if self._counts.device != device:
            self._counts = upload(self._counts.tolist(), torch.float64, device)
        return self._counts

    def record(self, decision: StepDecision) -> None:
        self._counts = decision.outcome[Outcome.SKIPS : Outcome.REFUSED]
        self._unread.append(decision)

    def report(self) -> None:
        """Never waits for a GPU, so there a warning or an error comes with a later step."""
        while self._unread and self._unread[0].arrived():
            decision = self._unread.popleft()
            decision.check_not_refused("this or an earlier step")
            run = int(decision.read(Outcome.SKIPS_IN_A_ROW))
            if run == 0:
                self._next_warning = self._first_warning
            elif run >= self._next_warning:
                self._next_warning *= 10
                steps = "a step" if run == 1 else f"{run} steps in a row"
                warn(
                    f"the optimizer has skipped {steps}, because the gradients had an "
                    "infinity or a NaN."
                )
