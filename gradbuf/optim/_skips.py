"""Counts the steps that non-finite gradients made an optimizer skip, and warns of runs of them."""

import collections

import torch

from gradbuf import _devices
from gradbuf._errors import warn
from gradbuf.kernels.step_kernels import upload
from gradbuf.optim._decision import Refusal, StepDecision


class Skips:
    """The first skip in a row warns, and each tenfold run warns again."""

    def __init__(self, total: int, dynamic_scale: bool) -> None:
        self._first_warning = self._next_warning = 10 if dynamic_scale else 1
        # The skips in all, the skips in a row, and the last step's Refusal.
        self._counts = torch.tensor([total, 0, 0], dtype=torch.int64, device="cpu")
        self._unread: collections.deque[tuple[torch.Tensor, torch.Event | None]]
        self._unread = collections.deque()

    def expect_overflows(self) -> None:
        """A dynamic scale finds its level by overflowing."""
        self._first_warning = 10
        self._next_warning = max(self._next_warning, 10)

    @property
    def total(self) -> int:
        return int(self._counts[0])

    def record(self, decision: StepDecision) -> None:
        """Never waits for a GPU, so there a warning or an error comes with a later step."""
        device = decision.proceed.device
        if self._counts.device != device:
            self._counts = upload(self._counts.tolist(), torch.int64, device)
        self._counts += decision.overflowed
        self._counts[1].mul_(~decision.proceed)
        self._counts[2].copy_(decision.refused)
        copy = self._counts.to("cpu", non_blocking=True, copy=True)
        self._unread.append((copy, _devices.event_now(device)))

    def report(self, wait: bool = False) -> None:
        if wait and self._unread and (event := self._unread[-1][1]) is not None:
            event.synchronize()
        while self._unread and (self._unread[0][1] is None or self._unread[0][1].query()):
            _, run, refused = self._unread.popleft()[0].tolist()
            if refused:
                raise Refusal(refused).error("this or an earlier step")
            if run == 0:
                self._next_warning = self._first_warning
            elif run >= self._next_warning:
                self._next_warning *= 10
                steps = "a step" if run == 1 else f"{run} steps in a row"
                warn(
                    f"the optimizer has skipped {steps}, because the gradients had an "
                    "infinity or a NaN."
                )
