"""What a step takes besides time: memory, launches and collectives."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import models
import peers
import torch
import workloads
from admission import BARE, assemble
from contenders import Contender, Gradbuf, GradbufAdamW, Task
from results import Row, Table, is_ours
from timing import Setting

from cases.timeline import is_collective
from gradbuf import _C
from gradbuf.kernels import grad_kernel

_MIB = 2**20
_M_MMAP_THRESHOLD = -3
_STEPPING: peers.Entrants = {
    "gradbuf, with its AdamW": GradbufAdamW,
    "gradbuf, with its sharded AdamW": functools.partial(GradbufAdamW, shard=True),
}
_MOVERS = re.compile(r"aten::(_foreach_)?(copy|add|mul|div|zero|fill|cat|clone|sum)_?$")


def _status_mib(key: str) -> float:
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def trim_heap() -> None:
    """Gives the pages that malloc has freed back to the system."""
    ctypes.CDLL(None).malloc_trim(0)


def held_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.memory_allocated() / _MIB
    trim_heap()
    return _status_mib("VmRSS")


def peak_mib(device: torch.device, work: Callable[[], object]) -> float:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() / _MIB
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return _status_mib("VmHWM")


def _memory_table(
    setting: Setting, dtype: torch.dtype, ours: peers.Entrants, updates: bool = False
) -> Table:
    device, width = setting.device, 64 if setting.small else 1024
    task = Task(workloads.chain(device, 32, width, bias=False, dtype=dtype), device, 1, updates)
    numel = 32 * width**2
    entrants = ours if updates else ours | peers.unsharded(task)
    # First, so that what the peers load and keep for good is not counted as theirs.
    with assemble(task, entrants) as field:
        admitted = list(field.admitted)
    rows = []
    for name in admitted:
        before = held_mib(device) + numel * dtype.itemsize / _MIB
        contender = entrants[name](task)
        for number in range(3):
            contender.step(task.batches(number))
        held = held_mib(device)
        peak = peak_mib(device, functools.partial(contender.step, task.batches(3)))
        figures = {"between steps, MiB": round(held - before), "peak, MiB": round(peak - before)}
        if is_ours(name) and not updates:
            report = contender.model.report()
            largest = max(bucket.nbytes for bucket in report.buckets)
            figures["buffer + 2 buckets"] = round((report.buffer_bytes + 2 * largest) / _MIB)
        rows.append(Row(name, is_ours(name), figures=figures))
        contender.close()
    rows += [Row(name, skipped=reason) for name, reason in field.skipped.items()]
    title = f"beyond {numel / 1e6:.0f}M weights in {dtype}" + ", with AdamW" * updates
    return Table("memory", title, rows)


def return_freed_memory() -> None:
    """From now on freed tensors go back to the system, and the resident size is what is in use."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)


def peak_memory(setting: Setting) -> Iterator[Table]:
    return_freed_memory()
    yield _memory_table(setting, torch.float32, {"gradbuf": Gradbuf})
    ours = {
        "gradbuf, fp32_grads=True": functools.partial(Gradbuf, fp32_grads=True),
        "gradbuf, default": Gradbuf,
    }
    yield _memory_table(setting, torch.bfloat16, ours)
    yield _memory_table(setting, torch.float32, _STEPPING, updates=True)


def _count(contender: Contender) -> tuple[int, int]:
    """Returns the launches and the collectives of one step."""
    batches = contender.task.batches(0)
    with torch.profiler.profile() as profile:
        contender.step(batches)
    events = profile.events()
    on_host = [event for event in events if event.device_type == torch.autograd.DeviceType.CPU]
    collectives = sum(map(is_collective, on_host))
    if contender.task.device.type == "cuda":
        launches = sum("LaunchKernel" in e.name or "MemcpyAsync" in e.name for e in on_host)
        return launches, collectives
    outermost = (e for e in on_host if not (e.cpu_parent and "aten::" in e.cpu_parent.name))
    return sum(bool(_MOVERS.match(e.name)) for e in outermost), collectives


def _launches_with_tables(task: Task) -> int:
    """The reducer batches its writes as on a GPU, for a kernel that only counts."""
    launches = []
    counter = grad_kernel.GradKernel(
        "counter", _C.table_kernel(lambda *_: launches.append(1), 4096)
    )
    with mock.patch.object(grad_kernel, "select", lambda device: counter):
        contender = Gradbuf(task)
    for number in range(3):
        launches.clear()
        contender.step(task.batches(number))
    contender.close()
    return len(launches)


def counts(setting: Setting) -> Iterator[Table]:
    width, length = (16, 4) if setting.small else (256, 64)
    task = Task(models.transformer(setting.device, "GPT", width, length), setting.device)
    entrants = {BARE: Contender, "gradbuf": Gradbuf} | peers.unsharded(task)
    rows = []
    with assemble(task, entrants) as field:
        tensors = len(field.admitted[BARE].params)
        bare, _ = _count(field.admitted.pop(BARE))
        for name, contender in field.admitted.items():
            launches, collectives = _count(contender)
            as_on_a_gpu = is_ours(name) and setting.device.type == "cpu"
            launches = _launches_with_tables(task) if as_on_a_gpu else launches - bare
            figures = {"launches": launches, "collectives": collectives}
            rows.append(Row(name, is_ours(name), figures=figures))
    with assemble(dataclasses.replace(task, updates=True), _STEPPING) as others:
        for name, contender in others.admitted.items():
            rows.append(Row(name, True, figures={"collectives": _count(contender)[1]}))
    rows += [Row(name, skipped=reason) for name, reason in field.skipped.items()]
    table = Table("counts", f"added to one backward of a GPT with {tensors} tensors", rows)
    if setting.device.type == "cpu":
        table.note = "Launches are the peers' tensor operations, and the tables that gradbuf packs."
    yield table
