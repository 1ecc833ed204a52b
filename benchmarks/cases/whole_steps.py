"""Zeroing, forward, backward, clipping and AdamW, under every wrapper."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import models
import peers
import torch
from admission import assemble
from contenders import Contender, Gradbuf, GradbufAdamW, Task
from results import Row, Spread, Table, compare, fastest_peers, is_ours, ratios
from timing import Setting
from workloads import Workload

PLAIN, DROP_IN, SHARDED = "gradbuf", "gradbuf, torch's AdamW", "gradbuf, sharded"
NARROW = ", bf16 wire"
# Rounds by (slow link, microbatches): of all, and then of gradbuf and the two fastest peers.
_HEATS = {(False, 1): 7, (False, 8): 3, (True, 1): 2, (True, 8): 2}
_FINALS = {(False, 1): 44, (False, 8): 18, (True, 1): 7, (True, 8): 7}


def _workloads(setting: Setting) -> dict[str, Workload]:
    if setting.model:
        return {setting.model: models.users_model(setting.device, setting.model)}
    width, length = (1024, 1024) if setting.device.type == "cuda" else (256, 64)
    if setting.small:
        width, length = 16, 4
    return {kind: models.transformer(setting.device, kind, width, length) for kind in models.KINDS}


def _groups(task: Task) -> dict[str, peers.Entrants]:
    fsdp: peers.Entrants = {"FSDP2": peers.FSDP2}
    others = peers.unsharded(task) | peers.with_small_buckets(task) | fsdp
    sharding = peers.sharded(None) | peers.sharded(peers.SMALL_BUCKET_MB) | fsdp
    if not task.updates:
        return {"without an optimizer": {PLAIN: Gradbuf} | others}
    return {
        "plain": {PLAIN: GradbufAdamW, DROP_IN: Gradbuf} | others,
        "sharded": {SHARDED: functools.partial(GradbufAdamW, shard=True)} | sharding,
    }


def _tables(setting: Setting, case: str, title: str, task: Task, slow: bool) -> Iterator[Table]:
    def turn(contender: Contender, number: int) -> float:
        return setting.wall_ms(functools.partial(contender.step, task.batches(number)))

    groups = _groups(task)
    entrants = {name: build for group in groups.values() for name, build in group.items()}
    narrowed = [name for name in (PLAIN, SHARDED) if slow and name in entrants]
    for name in narrowed:
        entrants[name + NARROW] = functools.partial(entrants[name], wire_dtype=torch.bfloat16)
    with assemble(task, entrants) as field:
        turns = {name: functools.partial(turn, one) for name, one in field.admitted.items()}
        times = setting.take_turns(turns, _HEATS[slow, task.microbatches])
        finalists = {name for name in times if is_ours(name)}
        for group in groups.values():
            finalists.update(fastest_peers({n: times[n] for n in group if n in times})[:2])
        turns = {name: turn for name, turn in turns.items() if name in finalists}
        for name, more in setting.take_turns(turns, _FINALS[slow, task.microbatches]).items():
            times[name] += more

    title += f", {task.microbatches} microbatch{'es' * (task.microbatches > 1)}"
    for label, group in groups.items():
        yield compare(
            case,
            f"{title}, {label}",
            {name: times[name] for name in group if name in times},
            {name: reason for name, reason in field.skipped.items() if name in group},
            dict.fromkeys((PLAIN, DROP_IN, SHARDED), 1.0),
        )
    if narrowed:
        pairs = {name: (times[name + NARROW], times[name]) for name in narrowed}
        rows = [Row(n, True, Spread.of(pair[0]), ratios(*pair), 0.65) for n, pair in pairs.items()]
        yield Table("narrow-wire", title + NARROW, rows, "the same with an fp32 wire")


def _all_tables(setting: Setting, case: str, slow: bool) -> Iterator[Table]:
    for title, workload in _workloads(setting).items():
        # With 16-bit weights each contender's optimizer would do another job.
        updates = all(param.dtype == torch.float32 for param in workload.build().parameters())
        for microbatches in (1, 8):
            task = Task(workload, setting.device, microbatches, updates)
            yield from _tables(setting, case, title, task, slow)


def on_this_link(setting: Setting) -> Iterator[Table]:
    return _all_tables(setting, "steps", slow=False)


def on_a_slow_link(setting: Setting) -> Iterator[Table]:
    return _all_tables(setting, "slow-link", slow=True)
