"""Clocks, and rounds in which the contenders take turns."""

from __future__ import annotations

import gc
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Setting:
    device: torch.device
    repeats: int | None
    """Overrules each case's own count."""
    small: bool
    model: str | None

    def now_ms(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return 1000 * time.perf_counter()

    def start_together(self) -> float:
        dist.barrier()
        return self.now_ms()

    def wall_ms(self, work: Callable[[], object]) -> float:
        start = self.start_together()
        work()
        return self.now_ms() - start

    def device_ms(self, work: Callable[[], object]) -> float:
        """The GPU's share alone, as in training, where the host runs ahead of it."""
        if self.device.type != "cuda":
            return self.wall_ms(work)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # About 50 ms, in which the host enqueues all of the work.
        torch.cuda._sleep(100_000_000)
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    def over_ranks(self, values: list[float], op: dist.ReduceOp.RedOpType) -> list[float]:
        combined = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(combined, op)
        return combined.tolist()

    def take_turns(
        self, turns: Mapping[str, Callable[[int], float]], repeats: int
    ) -> dict[str, list[float]]:
        """A turn is given the round's number, and returns its time. The slowest rank's counts."""
        times: dict[str, list[float]] = {name: [] for name in turns}
        # A turn inherits its predecessor's cache and heap, so all ranks shuffle the order alike.
        shuffler = random.Random(0)
        gc.collect()
        gc.disable()
        try:
            for number in range(self.repeats or repeats):
                for name in shuffler.sample(list(turns), len(turns)):
                    times[name].append(turns[name](number))
        finally:
            gc.enable()
        return {name: self.over_ranks(ms, dist.ReduceOp.MAX) for name, ms in times.items()}


def less(times: Mapping[str, list[float]], bare: str) -> dict[str, list[float]]:
    return {
        name: [ms - floor for ms, floor in zip(samples, times[bare], strict=True)]
        for name, samples in times.items()
        if name != bare
    }
