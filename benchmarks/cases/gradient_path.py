"""What each wrapper adds to a backward that does next to nothing itself."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import math
import statistics
from collections.abc import Callable, Iterator

import peers
import torch
import workloads
from admission import BARE, assemble
from contenders import Contender, Gradbuf, GradbufAdamW, Megatron, Task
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
    yield _added("tiny", title, *_time(setting, task, entrants, turn, 301), gradbuf=0.7)


def tiny_steps(setting: Setting) -> Iterator[Table]:
    layers = 10 if setting.small else 500
    task = Task(workloads.chain(setting.device, layers, width=8), setting.device, updates=True)

    def bare(task: Task) -> Contender:
        return Contender(dataclasses.replace(task, updates=False))

    def turn(contender: Contender, number: int) -> float:
        # Two steps, so that the first one's gather is in flight during the second, as in training.
        first, second = task.batches(2 * number), task.batches(2 * number + 1)
        return setting.wall_ms(lambda: (contender.step(first), contender.step(second))) / 2

    ours = {
        "gradbuf": GradbufAdamW,
        "gradbuf, sharded": functools.partial(GradbufAdamW, shard=True),
        "gradbuf, overlap_gather": functools.partial(GradbufAdamW, shard=True, overlap_gather=True),
    }
    entrants = {BARE: bare} | ours | peers.unsharded(task)
    title = f"time that wrapper, clipping and AdamW add to a step of {2 * layers:,} tiny tensors"
    targets = {"gradbuf": 0.5, "gradbuf, overlap_gather": 0.9}
    yield _added("tiny-steps", title, *_time(setting, task, entrants, turn, 101), **targets)


def accumulate(setting: Setting) -> Iterator[Table]:
    return _accumulate(setting, "accumulate", 1, {"gradbuf, fp32_grads=True": 0.3})


def microbatches(setting: Setting) -> Iterator[Table]:
    return _accumulate(setting, "microbatches", 8, {"gradbuf, default": 0.35})


def _accumulate(
    setting: Setting, case: str, count: int, targets: dict[str, float]
) -> Iterator[Table]:
    shapes = workloads.gpt2_shapes(8 if setting.small else 392)
    task = Task(workloads.scripted(setting.device, shapes, torch.bfloat16), setting.device, count)
    entrants: peers.Entrants = {
        BARE: Contender,
        "gradbuf, fp32_grads=True": functools.partial(Gradbuf, fp32_grads=True),
        "gradbuf, default": Gradbuf,
        "gradbuf's Megatron wrapper": functools.partial(Megatron, overlap=True, ours=True),
    }
    # torch's DDP sums in bf16.
    entrants |= {name: peer for name, peer in peers.unsharded(task).items() if "Megatron" in name}
    if importlib.util.find_spec("megatron") is None:
        entrants["zero, add each tensor and scale"] = peers.PerTensorAdd
    title = f"{sum(map(math.prod, shapes)) / 1e6:.0f}M bf16 gradients into fp32"
    title += f", in {count} microbatches" * (count > 1)

    def turn(clock: Callable[..., float], contender: Contender, number: int) -> float:
        ms = clock(contender.zero)
        for index, batch in enumerate(task.batches(number), 1):
            with contender.microbatch(last=index == count):
                ms += clock(functools.partial(backward, contender, contender.model(batch), index))
        return ms

    def backward(contender: Contender, loss: torch.Tensor, index: int) -> None:
        contender.backward(loss)
        if index == count:
            contender.finish()
        elif contender.model is contender.module:
            # Adding in bf16 is no part of what all contenders pay.
            contender.zero()

    clocks, repeats = {"": setting.wall_ms}, 31 if count == 1 else 11
    if setting.device.type == "cuda":
        clocks[", on the device alone"] = setting.device_ms
    for suffix, clock in clocks.items():
        times, skipped = _time(setting, task, entrants, functools.partial(turn, clock), repeats)
        yield _added(case, title + suffix, times, skipped, **targets)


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
