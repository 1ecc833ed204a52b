"""How gradbuf's costs grow with the number of tensors and of ranks."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterator

import torch
import torch.distributed as dist
import workloads
from admission import BARE, assemble
from contenders import Contender, Gradbuf, GradbufAdamW, Task
from results import Row, Spread, Table
from timing import Setting, less
from torch import nn

import gradbuf
from gradbuf._comm import hierarchy

MODELLED_RANKS = 1024


def _costs(setting: Setting, tensors: int) -> Row:
    workload = workloads.chain(setting.device, tensors // 2, width=8)
    with assemble(Task(workload, setting.device), {BARE: Contender, "gradbuf": Gradbuf}) as field:
        batches = field.admitted[BARE].task.batches(0)
        turns = {
            name: lambda _, one=one: setting.wall_ms(functools.partial(one.step, batches))
            for name, one in field.admitted.items()
        }
        added = less(setting.take_turns(turns, max(5, 30_000 // tensors)), BARE)["gradbuf"]

    module = workload.build()
    start = setting.start_together()
    contender = GradbufAdamW(
        Task(workloads.Workload(lambda: module, workload.batch), setting.device)
    )
    set_up = setting.now_ms() - start

    # A chain this deep would blow up.
    contender.optimizer.param_groups[0]["lr"] = 0.0

    def update(_: int) -> float:
        contender.step(batches)
        return setting.wall_ms(contender.update)

    updates = setting.take_turns({"update": update}, 4)["update"][1:]
    contender.close()
    costs = {
        "set-up": set_up,
        "added to a step": statistics.median(added),
        "AdamW": statistics.median(updates),
    }
    figures = {f"{name}, µs a tensor": 1000 * ms / tensors for name, ms in costs.items()}
    return Row(f"{tensors:,} tensors", True, figures=figures)


def with_tensors(setting: Setting) -> Iterator[Table]:
    # The first wrapper and the first optimizer check their kernels.
    _costs(setting, 1000 if not setting.small else 10)
    sizes = (10, 100) if setting.small else (1_000, 10_000, 100_000)
    rows = [_costs(setting, tensors) for tensors in sizes]
    yield Table("growth", "costs for each tensor, which are constant if growth is linear", rows)


def _agreement_ms(setting: Setting, ranks: int) -> list[float]:
    """With nothing to reduce, finish_grad_sync() is one. Each lines the ranks up for the next."""
    group = dist.new_group(list(range(ranks)))
    times = [0.0] * (setting.repeats or 101)
    if dist.get_rank() < ranks:
        module = nn.ParameterList(torch.zeros(8, device=setting.device) for _ in range(148))
        model = gradbuf.DistributedDataParallel(module, process_group=group)
        for index in range(-5, len(times)):
            start = setting.now_ms()
            model.finish_grad_sync()
            times[max(index, 0)] = setting.now_ms() - start
    return [total / ranks for total in setting.over_ranks(times, dist.ReduceOp.SUM)]


def agreement(setting: Setting) -> Iterator[Table]:
    world = dist.get_world_size()
    sizes = sorted({2**power for power in range(1, world.bit_length())} | {world})
    times = {ranks: Spread.of(_agreement_ms(setting, ranks)) for ranks in sizes}
    rows = [Row(f"{ranks} ranks", True, ms) for ranks, ms in times.items()]
    levels = [len(members) for members in hierarchy.partners(0, MODELLED_RANKS)]
    table = Table("agreement", "one agreement on 148 tensors", rows)
    if all(size in times for size in levels):
        figures = {"modelled ms": sum(times[size].median for size in levels)}
        rows.append(Row(f"{MODELLED_RANKS:,} ranks: a model", True, figures=figures))
        table.note = f"The model adds up the times of its levels, which have {levels} ranks."
    yield table
