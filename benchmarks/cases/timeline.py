"""When each bucket travels, beside the layers of backward, as torch's profiler saw it on rank 0."""

from __future__ import annotations

from collections.abc import Iterator

import peers
import torch
from admission import assemble
from contenders import Contender, Gradbuf
from results import Row, Span, Table, is_ours
from timing import Setting
from torch.autograd.profiler_util import FunctionEvent

from cases.gradient_path import sleeping_layers


def is_collective(event: FunctionEvent) -> bool:
    return event.name.startswith(("gloo:", "nccl:"))


def _spans(setting: Setting, contender: Contender) -> list[Span]:
    contender.zero()
    loss = contender.model(contender.task.workload.batch(0))
    with torch.profiler.profile() as profile:
        setting.start_together()
        with torch.profiler.record_function("whole"):
            contender.backward(loss)
            contender.finish()
            setting.now_ms()
    on_host = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CPU]
    whole = next(event.time_range for event in on_host if event.name == "whole")
    layers = [event.time_range for event in on_host if event.name == "backward"]
    if setting.device.type == "cuda":
        sent = [e for e in profile.events() if e.name.startswith("ncclDevKernel")]
    else:
        sent = filter(is_collective, on_host)
    lanes = {
        "backward": [(layer.start, layer.end) for layer in layers],
        "exposed": [(max(layer.end for layer in layers), whole.end)],
        "collective": sorted((event.time_range.start, event.time_range.end) for event in sent),
    }
    return [
        Span(lane, (start - whole.start) / 1000, (end - whole.start) / 1000)
        for lane, spans in lanes.items()
        for start, end in spans
        if start >= whole.start
    ]


def record(setting: Setting) -> Iterator[Table]:
    task = sleeping_layers(setting, skipped_layers=0)
    entrants = {"gradbuf": Gradbuf, "torch DDP, bucket views": peers.TorchDDP}
    table = Table("timeline", "buckets against the backward of 24 sleeping layers", [])
    with assemble(task, entrants) as field:
        for name, contender in field.admitted.items():
            samples = [_spans(setting, contender) for _ in range(setting.repeats or 5)]
            samples.sort(key=lambda spans: max(span.end_ms for span in spans))
            spans = table.timelines[name] = samples[len(samples) // 2]
            exposed = next(span for span in spans if span.lane == "exposed")
            figures = {"backward ends, ms": exposed.start_ms, "all reduced, ms": exposed.end_ms}
            table.rows.append(Row(name, is_ours(name), figures=figures))
    yield table
