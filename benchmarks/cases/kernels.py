"""Each kernel against a copy that moves as many bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from results import Row, Spread, Table, ratios
from timing import Setting

from gradbuf.kernels import grad_kernel, step_kernels
from gradbuf.kernels.reference import Op
from gradbuf.kernels.rounding_reference import Rounding
from gradbuf.kernels.step_reference import AdamColumns

TENSORS = 16


def _works(device: torch.device, numel: int) -> dict[str, tuple[int, Callable[[], object]]]:
    """By name: the bytes that it moves for each element, and the call."""

    def tensors(dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, ...]:
        return torch.rand(numel, device=device).add_(1).to(dtype).chunk(TENSORS)

    # Both have been checked against their references by now.
    accumulate, step = grad_kernel.select(device).kernel, step_kernels.select(device)
    slots, grads, narrow = tensors(), tensors(), tensors(torch.bfloat16)

    def write(sources: tuple[torch.Tensor | None, ...], op: Op) -> Callable[[], object]:
        rows = [(slot, source, op.value, 2) for slot, source in zip(slots, sources, strict=True)]
        return functools.partial(accumulate.run, rows)

    casts = zip(slots, narrow, tensors(torch.bfloat16), strict=True)
    fused = [(slot, source, Op.MERGE_ADD_CAST.value, 1, cast) for slot, source, cast in casts]
    columns = AdamColumns(grads, tensors(torch.bfloat16), tensors(), tensors(), tensors())
    one = torch.ones((), dtype=torch.float64, device=device)
    coefficients = torch.tensor(TENSORS * [[1, 1, 0.1, 0.9, 0.1, 1e-3, 1, 1e-8]], device=device)
    halved = AdamColumns(*columns[:3], tensors(torch.bfloat16), tensors(torch.bfloat16))
    keys = torch.tensor([[0, key, 0] for key in range(TENSORS)], device=device)
    rounding = Rounding(keys, torch.ones(1, device=device))
    rounds = step_kernels.select_for_bf16_moments(device).adamw
    return {
        "overwrite from bf16": (6, write(narrow, Op.OVERWRITE)),
        "overwrite from fp32": (8, write(grads, Op.OVERWRITE)),
        "add from bf16": (10, write(narrow, Op.ADD)),
        "add from fp32": (12, write(grads, Op.ADD)),
        "zero-fill": (4, write(TENSORS * (None,), Op.OVERWRITE)),
        "cast to bf16": (6, write(tensors(torch.bfloat16), Op.CAST)),
        "merge, add and cast": (14, functools.partial(accumulate.run, fused)),
        "norm": (4, functools.partial(step.norm, grads, TENSORS * [1.0], one)),
        "AdamW, bf16 weights": (32, functools.partial(step.adamw, columns, coefficients, one)),
        "AdamW, bf16 moments too": (
            24,
            functools.partial(rounds, halved, coefficients, one, rounding),
        ),
    }


def against_a_copy(setting: Setting) -> Iterator[Table]:
    on_gpu = setting.device.type == "cuda"
    numel = 2 ** (14 if setting.small else 27 if on_gpu else 25)
    works = _works(setting.device, numel)
    source = torch.ones(16 * numel // 4, device=setting.device)
    target = torch.zeros_like(source)
    rows = []
    for name, (nbytes, work) in works.items():
        # A copy reads each byte and writes it.
        floats = nbytes * numel // 8
        pair = {name: work, "copy": functools.partial(target[:floats].copy_, source[:floats])}
        turns = {key: lambda _, call=call: setting.device_ms(call) for key, call in pair.items()}
        times = setting.take_turns(turns, 11)
        ms, ratio = Spread.of(times[name]), ratios(times[name], times["copy"])
        figures = {"GB/s": nbytes * numel / ms.median / 1e6, "% of the copy's": 100 / ratio.median}
        rows.append(Row(name, True, ms, ratio, 1 / 0.9 if on_gpu else None, figures=figures))
    title = f"each kernel on {numel:,} elements in {TENSORS} tensors"
    yield Table("kernels", title, rows, "a copy that moves the same bytes")
