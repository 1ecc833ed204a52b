"""Chooses the accumulate kernel for a device, and checks it there before it is trusted."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from gradbuf import _C, _devices
from gradbuf._errors import warn
from gradbuf._torch import tree_map_only
from gradbuf.kernels import reference

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_Kernels = TypeVar("_Kernels")


@dataclass(frozen=True)
class GradKernel:
    name: str
    kernel: _C.Kernel


def cpu_name(portable: bool) -> str:
    return "c++ avx2" if _C.has_avx2() and not portable else "c++ portable"


def cpu(portable: bool = False) -> GradKernel:
    return GradKernel(cpu_name(portable), _C.cpu_kernel(portable))


def triton() -> GradKernel:
    from gradbuf.kernels import accumulate

    return GradKernel("triton", _C.table_kernel(accumulate.launch, accumulate.BLOCK))


def plain() -> GradKernel:
    return GradKernel("pytorch reference", _C.reference_kernel(reference.accumulate))


def native(device: torch.device) -> GradKernel:
    if device.type == "cpu":
        return cpu()
    return triton() if _devices.triton_serves(device) else plain()


def verify(chosen: GradKernel, device: torch.device) -> None:
    """Raises unless every operation gives exactly the reference's result."""
    # Longer than a block, so that both the full and the masked path run.
    numel = 4096 + 37
    # Not random: the generators belong to the user's program.
    wave = torch.arange(2 * numel + 1, dtype=torch.float32, device=device).sin()
    rows: list[Any] = []
    for dtype, op in itertools.product((*DTYPES, None), reference.Op):
        # The sources of ADD are misaligned. Half of MERGE's are the old value's rounding.
        shift = int(op == reference.Op.ADD)
        src = None if dtype is None else wave.to(dtype, copy=True)[shift : numel + shift]
        dst = torch.cat([wave[: numel // 2], wave[-(numel - numel // 2) :]])
        if op not in reference.OPS_WITH_COPY:
            rows.append((dst, src, op.value, 3 + shift))
        elif src is not None:
            rows.append((dst, src.flip(0), op.value, 3, src))
    expected = tree_map_only(torch.Tensor, torch.clone, rows)
    with _devices.made_current(device):
        chosen.kernel.run(rows)
    for wanted, row in zip(expected, rows, strict=True):
        reference.accumulate(*wanted)
        if not all(
            torch.equal(a, b) for a, b in zip(wanted, row, strict=True) if torch.is_tensor(a)
        ):
            _, src, code, *_ = row
            source = "no source" if src is None else src.dtype
            raise RuntimeError(
                f"the {chosen.name} kernel is wrong on {device} for "
                f"{reference.Op(code).name} with {source}"
            )


def verified_or(
    fallback: Callable[[], _Kernels],
    make: Callable[[torch.device], _Kernels],
    check: Callable[[_Kernels, torch.device], None],
    device: torch.device,
) -> _Kernels:
    try:
        kernels = make(device)
        check(kernels, device)
    except Exception as error:
        warn(
            f"a fused kernel is not usable on {device} ({error!r}). Plain PyTorch operations take "
            "its place, which is right but slower."
        )
        return fallback()
    return kernels


@functools.cache
def select(device: torch.device) -> GradKernel:
    return verified_or(plain, native, verify, device)
