"""What each wrapper adds to a backward that does next to nothing itself."""

from __future__ import annotations

import functools
import importlib.util
import math
import statistics
from collections.abc import Callable, Iterator

import peers
import torch
import workloads
from admission import BARE, assemble
from contenders import Contender, Gradbuf, Megatron, Task
from results import Table, compare
from timing import Setting, less

Turn = Callable[[Contender, int], float]


def _time(
    setting: Setting, task: Task, entrants: peers.Entrants, turn: Turn, repeats: int
) -> tuple[dict[str, list[float]], dict[str, str]]:
    with assemble(task, entrants) as field:
        turns = {name: functools.partial(turn, one) for name, one in field.admitted.items()}
        return setting.take_turns(turns, repeats), field.skipped


def _added(
    case: str, title: str, times: dict[str, list[float]], skipped: dict[str, str], **targets: float
) -> Table:
    table = compare(case, title, less(times, BARE), skipped, targets)
    table.note = f"The {statistics.median(times[BARE]):.1f} ms with no wrapper are subtracted."
    return table


def tiny_tensors(setting: Setting) -> Iterator[Table]:
    layers = 10 if setting.small else 500
    task = Task(workloads.chain(setting.device, layers, width=8), setting.device)

    def turn(contender: Contender, number: int) -> float:
        return setting.wall_ms(functools.partial(contender.step, task.batches(number)))

    entrants = {BARE: Contender, "gradbuf": Gradbuf} | peers.unsharded(task)
    title = f"time added to a step by {2 * layers:,} tiny tensors"
    yield _added("tiny", title, *_time(setting, task, entrants, turn, 101), gradbuf=0.5)


def accumulate(setting: Setting) -> Iterator[Table]:
    shapes = workloads.gpt2_shapes(8 if setting.small else 392)
    task = Task(workloads.scripted(setting.device, shapes, torch.bfloat16), setting.device)
    headline = "gradbuf, fp32_grads=True"
    entrants: peers.Entrants = {
        BARE: Contender,
        headline: functools.partial(Gradbuf, fp32_grads=True),
        "gradbuf, default": Gradbuf,
        "gradbuf's Megatron wrapper": functools.partial(Megatron, overlap=True, ours=True),
    }
    # torch's DDP sums in bf16.
    entrants |= {name: peer for name, peer in peers.unsharded(task).items() if "Megatron" in name}
    if importlib.util.find_spec("megatron") is None:
        entrants["zero, add each tensor and scale"] = peers.PerTensorAdd
    title = f"{sum(map(math.prod, shapes)) / 1e6:.0f}M bf16 gradients into fp32"

    def turn(clock: Callable[..., float], contender: Contender, number: int) -> float:
        def backward() -> None:
            contender.backward(loss)
            contender.finish()

        zeroing = clock(contender.zero)
        loss = contender.model(task.workload.batch(number))
        return zeroing + clock(backward)

    clocks = {"": setting.wall_ms}
    if setting.device.type == "cuda":
        clocks[", on the device alone"] = setting.device_ms
    for suffix, clock in clocks.items():
        times, skipped = _time(setting, task, entrants, functools.partial(turn, clock), 31)
        yield _added("accumulate", title + suffix, times, skipped, **{headline: 0.3})


def sleeping_layers(setting: Setting, skipped_layers: int) -> Task:
    shapes = 24 * [(8, 8) if setting.small else (1024, 1024)]
    sleep_ms = 1 if setting.small else 8
    workload = workloads.scripted(setting.device, shapes, torch.float32, sleep_ms, skipped_layers)
    return Task(workload, setting.device)


def _exposed(
    setting: Setting, case: str, title: str, skipped_layers: int, target: float
) -> Iterator[Table]:
    task = sleeping_layers(setting, skipped_layers)
    whole: dict[str, list[float]] = {}

    def turn(name: str, contender: Contender, number: int) -> float:
        contender.zero()
        loss = contender.model(task.workload.batch(number))
        start = setting.start_together()
        contender.backward(loss)
        contender.finish()
        end = setting.now_ms()
        whole.setdefault(name, []).append(end - start)
        return end - contender.module.last_gradient_at_ms

    defaults, tuned = peers.unsharded(task), peers.with_small_buckets(task)
    with assemble(task, {"gradbuf": Gradbuf} | defaults | tuned) as field:
        turns = {name: functools.partial(turn, name, one) for name, one in field.admitted.items()}
        times = setting.take_turns(turns, 21)
    for others, suffix, targets in (
        (defaults, "", {"gradbuf": target}),
        (tuned, ", against peers with a bucket for each", {}),
    ):
        table = compare(
            case,
            title + suffix,
            {name: times[name] for name in ("gradbuf", *others) if name in times},
            {name: reason for name, reason in field.skipped.items() if name in others},
            targets,
        )
        for row in table.rows:
            if row.ms:
                row.figures["whole backward, ms"] = statistics.median(whole[row.name])
        yield table


def exposed(setting: Setting) -> Iterator[Table]:
    return _exposed(setting, "exposed", "time left after 24 sleeping layers", 0, 0.6)


def exposed_with_skips(setting: Setting) -> Iterator[Table]:
    return _exposed(setting, "skipped", "time left after 22 of 24 sleeping layers", 2, 0.5)
