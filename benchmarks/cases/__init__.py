"""Each case is a generator of tables, which all ranks run together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cluster
from results import Table
from timing import Setting

from cases import (
    checkpoints,
    footprint,
    gpt2,
    gradient_path,
    growth,
    kernels,
    optimizer,
    shard_grads,
    step_costs,
    timeline,
    whole_steps,
)


@dataclass(frozen=True)
class Case:
    run: Callable[[Setting], Iterator[Table]]
    ranks: int
    """Unless torchrun has started them."""
    slow_link: bool = False
    simulated: bool = False
    """Whether its own ranks run on the simulated device."""


CASES = {
    "tiny": Case(gradient_path.tiny_tensors, 2),
    "tiny-steps": Case(gradient_path.tiny_steps, 2),
    "accumulate": Case(gradient_path.accumulate, 1),
    "microbatches": Case(gradient_path.microbatches, 1),
    "exposed": Case(gradient_path.exposed, 2),
    "skipped": Case(gradient_path.exposed_with_skips, 2),
    "timeline": Case(timeline.record, 2),
    "optimizer": Case(optimizer.step, 1),
    "steps": Case(whole_steps.on_this_link, 2),
    "gpt2": Case(gpt2.against_ddp, 2),
    "slow-link": Case(whole_steps.on_a_slow_link, 2, slow_link=True),
    "shard-grads": Case(shard_grads.on_a_slow_link, 2, slow_link=True),
    "shard-grads-memory": Case(shard_grads.memory, 4),
    "kernels": Case(kernels.against_a_copy, 1),
    "memory": Case(footprint.peak_memory, 2),
    "checkpoint": Case(checkpoints.time_blocked, 2),
    "checkpoint-memory": Case(checkpoints.peak_memory, 2),
    "counts": Case(footprint.counts, 2),
    "step-costs": Case(step_costs.count, 2, simulated=True),
    "growth": Case(growth.with_tensors, 1),
    "agreement": Case(growth.agreement, 16),
    "cluster": Case(lambda _: cluster.tables(), 1),
}
