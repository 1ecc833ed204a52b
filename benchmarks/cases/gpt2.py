"""Whole steps of GPT-2 under gradbuf and under torch's DDP."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import models
import peers
import torch
from admission import assemble
from contenders import Contender, Gradbuf, GradbufAdamW, Task
from results import Row, Table, compare
from timing import Setting

from cases.whole_steps import DROP_IN, PLAIN

FULL = models.GPT2Size(layers=12, width=768, heads=12, vocabulary=50257, length=1024, sequences=8)
SMALL = models.GPT2Size(layers=1, width=16, heads=2, vocabulary=64, length=8, sequences=2)
ENTRANTS: peers.Entrants = {
    PLAIN: GradbufAdamW,
    DROP_IN: Gradbuf,
    "torch DDP, bucket views": peers.TorchDDP,
    "torch DDP, batched copy": functools.partial(peers.TorchDDP, batched_grad_copy=True),
}


def against_ddp(setting: Setting) -> Iterator[Table]:
    if setting.device.type == "cpu" and not setting.small:
        reason = "a step is 7 TFLOP, which is too much for a CPU"
        yield Table("gpt2", "not run", [Row("all contenders", skipped=reason)])
        return

    def turn(contender: Contender, number: int) -> float:
        return setting.wall_ms(functools.partial(contender.step, task.batches(number)))

    size = SMALL if setting.small else FULL
    task = Task(models.gpt2(setting.device, size), setting.device, updates=True)
    # Admission is in fp32, since in bf16 two right runs differ by more than it allows.
    with assemble(task, ENTRANTS) as field:
        for contender in field.admitted.values():
            contender.task = dataclasses.replace(task, autocast=torch.bfloat16)
            contender.step(task.batches(0))
        turns = {name: functools.partial(turn, one) for name, one in field.admitted.items()}
        times = setting.take_turns(turns, 31)
        numel = sum(param.numel() for param in field.admitted[PLAIN].params)
    title = f"{numel:,} parameters, {size.sequences} x {size.length} tokens, bf16 autocast"
    targets = {} if setting.small else dict.fromkeys((PLAIN, DROP_IN), 1.0)
    yield compare("gpt2", title, times, field.skipped, targets)
