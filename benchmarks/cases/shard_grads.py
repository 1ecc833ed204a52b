"""shard_grads=True beside DeepSpeed's ZeRO 2 and FSDP2: bf16 weights, fp32 masters and AdamW."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import models
import peers
import torch
import torch.distributed as dist
import workloads
from admission import assemble
from contenders import Contender, GradbufAdamW, Task
from results import Row, Table, compare, is_ours
from timing import Setting
from torch import nn

from cases import footprint

MICROBATCHES = 4
_OURS = "gradbuf, shard_grads"
_STAGED = functools.partial(GradbufAdamW, shard=True, shard_grads=True)
_ZERO_2 = functools.partial(peers.DeepSpeed, stage=2)
_DEFAULTS: peers.Entrants = {
    "DeepSpeed ZeRO 2": functools.partial(_ZERO_2, bucket_mb=None),
    "FSDP2": functools.partial(peers.FSDP2, keeps_weights=False, keeps_gradients=False),
}
_TUNED: peers.Entrants = {
    "DeepSpeed ZeRO 2, 4 MiB buckets": functools.partial(_ZERO_2, bucket_mb=peers.SMALL_BUCKET_MB),
    "DeepSpeed ZeRO 2, 4 MiB buckets, reducing to owners": functools.partial(
        _ZERO_2, bucket_mb=peers.SMALL_BUCKET_MB, use_multi_rank_bucket_allreduce=False
    ),
    "FSDP2, whole weights": functools.partial(peers.FSDP2, keeps_gradients=False),
}
# These reduce once in a step, and so need memory for whole gradients.
_WHOLE: peers.Entrants = {
    "gradbuf, shard=True alone": functools.partial(GradbufAdamW, shard=True),
    "FSDP2, whole weights and gradients": peers.FSDP2,
}


def _bytes_on_loopback() -> int:
    dist.barrier()
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.strip().startswith("lo:"))


class _WideLinear(nn.Linear):
    """Most CPUs have no bf16 product, and emulating it would take longer than all communication."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(x.float(), self.weight.float(), bias).to(x.dtype)


def _in_bf16(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _WideLinear
    return module.bfloat16()


def on_a_slow_link(setting: Setting) -> Iterator[Table]:
    width, length = (16, 4) if setting.small else (256, 64)
    gpt = models.transformer(setting.device, "GPT", width, length)
    workload = dataclasses.replace(gpt, build=lambda: _in_bf16(gpt.build()))
    task = Task(workload, setting.device, MICROBATCHES, updates=True)
    numel = sum(param.numel() for param in workload.build().parameters())
    sent: dict[str, int] = {}

    def turn(name: str, contender: Contender, number: int) -> float:
        before = _bytes_on_loopback()
        ms = setting.wall_ms(functools.partial(contender.step, task.batches(number)))
        sent[name] = _bytes_on_loopback() - before
        return ms

    with assemble(task, {_OURS: _STAGED} | _DEFAULTS | _TUNED | _WHOLE) as field:
        turns = {name: functools.partial(turn, name, one) for name, one in field.admitted.items()}
        times = setting.take_turns(turns, 9)
    title = f"a bf16 GPT of {numel / 1e6:.1f}M parameters, {MICROBATCHES} microbatches, against"
    for others, label, targets in (
        (_DEFAULTS, "the peers' defaults", {_OURS: 0.7}),
        (_TUNED, "tuned peers", {}),
        (_WHOLE, "modes that keep whole gradients", {}),
    ):
        table = compare(
            "shard-grads",
            f"{title} {label}",
            {name: times[name] for name in (_OURS, *others) if name in times},
            {name: reason for name, reason in field.skipped.items() if name in others},
            targets,
        )
        for row in table.rows:
            if row.ms:
                each = sent[row.name] / numel / dist.get_world_size()
                row.figures["bytes that a rank sends, a parameter"] = round(each, 2)
        yield table


def memory(setting: Setting) -> Iterator[Table]:
    footprint.return_freed_memory()
    device, (layers, width) = setting.device, (2, 16) if setting.small else (48, 1024)
    numel, small = (
        layers * width**2,
        functools.partial(_STAGED, bucket_cap_mb=peers.SMALL_BUCKET_MB),
    )

    def task_of(layers: int, width: int) -> Task:
        chain = workloads.chain(device, layers, width, bias=False, dtype=torch.bfloat16)
        return Task(chain, device, 2, updates=True)

    ours: peers.Entrants = {
        _OURS: _STAGED,
        f"{_OURS}, 4 MiB buckets": small,
        f"{_OURS}, 4 MiB buckets, bf16 moments": functools.partial(
            small, moments_dtype=torch.bfloat16
        ),
    }
    entrants = ours | _DEFAULTS | _TUNED | _WHOLE
    # First, so that what the peers load and keep for good is not counted as theirs.
    with assemble(task_of(2, 16), entrants) as field:
        admitted = list(field.admitted)
    rows, task = [], task_of(layers, width)
    for name in admitted:
        before = footprint.held_mib(device)
        contender = entrants[name](task)
        contender.step(task.batches(0))
        held = footprint.held_mib(device)
        peak = footprint.peak_mib(device, functools.partial(contender.step, task.batches(1)))
        most = setting.over_ranks([held - before, peak - before], dist.ReduceOp.MAX)
        figures = zip(("between steps", "at the peak"), most, strict=True)
        per_parameter = {key: round(mib * 2**20 / numel, 2) for key, mib in figures}
        rows.append(Row(name, is_ours(name), figures=per_parameter))
        contender.close()
    rows += [Row(name, skipped=reason) for name, reason in field.skipped.items()]
    yield Table("shard-grads-memory", f"bytes for each of {numel / 1e6:.0f}M bf16 parameters", rows)
