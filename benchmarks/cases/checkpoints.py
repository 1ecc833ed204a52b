"""How long a save holds up training, and how much memory a save and a load take."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from results import Row, Spread, Table, ratios
from timing import Setting
from torch import nn

import gradbuf
from cases import footprint
from gradbuf._checkpoint import host_copies

_LAYERS = 48
_HOST = torch.device("cpu")


class _Run:
    """bf16 weights under a sharded AdamW."""

    def __init__(self, setting: Setting, steps: int) -> None:
        self._batch = torch.ones(1, 32 if setting.small else 1024).to(
            setting.device, torch.bfloat16
        )
        width = self._batch.numel()
        layers = nn.Sequential(*[nn.Linear(width, width, bias=False) for _ in range(_LAYERS)])
        self.model = gradbuf.DistributedDataParallel(layers.to(setting.device, torch.bfloat16))
        self.optimizer = gradbuf.optim.AdamW(self.model.parameters(), shard=True)
        self.numel = _LAYERS * width**2
        self.title = f"{self.numel / 1e6:.0f}M bf16 weights with a sharded AdamW"
        for _ in range(steps):
            self.step()

    def step(self) -> None:
        self.model(self._batch).float().square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


@contextlib.contextmanager
def _shared_folder() -> Iterator[Path]:
    """In the working directory, since the temporary one may be in memory, or each node's own."""
    with contextlib.ExitStack() as stack:
        names = [None]
        if dist.get_rank() == 0:
            names = [stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir="."))]
        dist.broadcast_object_list(names)
        yield Path(names[0])
        dist.barrier()


def time_blocked(setting: Setting) -> Iterator[Table]:
    run = _Run(setting, steps=2)

    def turn(folder: Path, blocking: bool, _: int) -> float:
        start = setting.start_together()
        pending = gradbuf.save_checkpoint(folder, run.model, run.optimizer, blocking=blocking)
        blocked = setting.now_ms() - start
        run.step()
        if pending is not None:
            pending.result()
        return blocked

    def first_turn(folder: Path, number: int) -> float:
        host_copies.release()
        footprint.trim_heap()
        return turn(folder, False, number)

    with _shared_folder() as folder:
        ways = {"gradbuf, blocking": True, "gradbuf, blocking=False": False}
        turns = {name: functools.partial(turn, folder, way) for name, way in ways.items()}
        turns["gradbuf, the first with blocking=False"] = functools.partial(first_turn, folder)
        turn(folder, False, 0)
        times = setting.take_turns(turns, 9)
    (baseline, blocking), (name, background), (first_name, first) = times.items()
    rows = [
        Row(baseline, True, Spread.of(blocking)),
        Row(name, True, Spread.of(background), ratios(background, blocking), target=0.25),
        Row(first_name, True, Spread.of(first), ratios(first, blocking)),
    ]
    yield Table("checkpoint", f"until save_checkpoint() returns, {run.title}", rows, baseline)


def peak_memory(setting: Setting) -> Iterator[Table]:
    footprint.return_freed_memory()
    rows = []

    def measure(name: str, run: _Run, call: functools.partial[object]) -> None:
        def work() -> None:
            if (pending := call(run.model, run.optimizer)) is not None:
                pending.result()

        peak = footprint.peak_mib(_HOST, work)
        # What a save keeps for the next is not training's memory.
        host_copies.release()
        run.step()
        beyond = max(peak - footprint.held_mib(_HOST), 0)
        (most,) = setting.over_ranks([beyond], dist.ReduceOp.MAX)
        rows.append(Row(name, True, figures={"host peak beyond training, MiB": round(most)}))

    with _shared_folder() as folder:
        save = functools.partial(gradbuf.save_checkpoint, folder)
        load = functools.partial(gradbuf.load_checkpoint, folder)
        run = _Run(setting, steps=2)
        # The first call imports.
        save(run.model, run.optimizer)
        measure("save", run, save)
        measure("save, blocking=False", run, functools.partial(save, blocking=False))
        measure("load, before the first step", _Run(setting, steps=0), load)
        measure("load, in mid-training", run, load)
        run.model.register_load_state_dict_post_hook(lambda *_: None)
        measure("the same, with a load hook on the model", run, load)
    mib = run.numel / 2**20
    note = (
        f"The weights take {2 * mib:.0f} MiB, and a rank's share of the optimizer's state "
        f"{12 * mib / dist.get_world_size():.0f} MiB."
    )
    yield Table("checkpoint-memory", run.title, rows, note=note)
