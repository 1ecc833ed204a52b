"""What an optimizer's step asks of the device and of the other ranks' hosts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from results import Row, Table
from timing import Setting
from torch import nn

import gradbuf
from gradbuf.integrations import _routing


def _mixed(params: Any, **options: Any) -> Any:
    return gradbuf.optim.MixedPrecisionOptimizer(torch.optim.AdamW(params), **options)


def _clip_as_an_adapter(optimizer: Any, step_follows: bool = False) -> None:
    with _routing.clipping([optimizer], step_follows):
        _routing.clip_by_norm([optimizer], optimizer.param_groups[0]["params"], 1.0)


def _costs(
    device: torch.device, build: Callable[..., Any], clip: Callable[[Any], None] | None = None
) -> dict[str, float]:
    """Of the third step."""
    module = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device, torch.bfloat16)
    model = gradbuf.DistributedDataParallel(module)
    optimizer = build(model.parameters(), max_grad_norm=None if clip else 1.0)
    reducer, costs = model._engine_group.dense.reducer, {}
    for _ in range(3):
        barriers = reducer.barriers
        optimizer.zero_grad()
        batch = torch.ones(1, 8, dtype=torch.bfloat16, device=device)
        optimizer.scale_loss(model(batch).float().mean()).backward()
        if clip:
            clip(optimizer)
        if device.type == "sim" and not clip:
            import simulator

            operations, waits = simulator.count(optimizer.step)
            gathers = len(model.report().buckets) * reducer.sharded
            costs = {"device operations": operations - gathers, "host reads": waits}
        else:
            optimizer.step()
        costs["agreements waited for"] = reducer.barriers - barriers
    return costs


def count(setting: Setting) -> Iterator[Table]:
    scaled = functools.partial(gradbuf.optim.AdamW, loss_scale="dynamic")
    ways = {
        "AdamW": [scaled],
        "AdamW, sharded": [functools.partial(scaled, shard=True)],
        "MixedPrecisionOptimizer": [functools.partial(_mixed, loss_scale="dynamic")],
        "clipped as by a Trainer": [
            scaled,
            functools.partial(_clip_as_an_adapter, step_follows=True),
        ],
        "clipped as by Accelerate or Fabric": [scaled, _clip_as_an_adapter],
    }
    rows = [Row(name, True, figures=_costs(setting.device, *way)) for name, way in ways.items()]
    note = "Operations and reads are those of step() without gathers, on the simulator only."
    yield Table("step-costs", "one step with clipping", rows, note=note)
