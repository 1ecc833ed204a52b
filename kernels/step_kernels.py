"""Chooses the optimizer's kernels for a device, and checks them there before they are trusted."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gradbuf import _C, _devices
from gradbuf.kernels import step_reference
from gradbuf.kernels.grad_kernel import DTYPES, cpu_name, verified_or
from gradbuf.kernels.step_reference import AdamRow, Coefficients

Rows = Sequence[AdamRow]


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """torch.tensor(values, device=...) would make the host wait for the device."""
    pinned = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")
    return pinned.to(device, non_blocking=True)


class StepKernels:
    """The reference. Both run on the current device and stream, and take at least one tensor."""

    name = "pytorch reference"

    def norm(self, grads: Sequence[torch.Tensor], factor: torch.Tensor) -> torch.Tensor:
        """Returns the sum of (grads * factor) ** 2 and the number of zeros, in float64."""
        return torch.stack([step_reference.norm(grad, factor) for grad in grads]).sum(0)

    def adamw(self, rows: Rows, coefficients: torch.Tensor, proceed: torch.Tensor) -> None:
        """The weights have one dtype. `coefficients` is fp32, with a row for each of `rows`."""
        for row, own in zip(rows, coefficients, strict=True):
            step_reference.adamw(row, Coefficients(*own), proceed)


@dataclass
class _TableKernels(StepKernels):
    name: str = field()
    launch_norm: Callable[[torch.Tensor, int, torch.Tensor], torch.Tensor]
    norm_block: int
    launch_adamw: Callable[[torch.Tensor, int, torch.dtype, torch.Tensor, torch.Tensor], None]
    adamw_block: int

    def norm(self, grads: Sequence[torch.Tensor], factor: torch.Tensor) -> torch.Tensor:
        table, blocks = _C.step_table([grads], self.norm_block)
        if blocks == 0:
            return factor.new_zeros(2, dtype=torch.float64)
        return self.launch_norm(table, blocks, factor).sum(0, dtype=torch.float64)

    def adamw(self, rows: Rows, coefficients: torch.Tensor, proceed: torch.Tensor) -> None:
        table, blocks = _C.step_table(list(zip(*rows, strict=True)), self.adamw_block)
        if blocks > 0:
            self.launch_adamw(table, blocks, rows[0].weight.dtype, coefficients, proceed)


def cpu(portable: bool = False) -> StepKernels:
    norm = functools.partial(_C.cpu_norm, portable)
    adamw = functools.partial(_C.cpu_adamw, portable)
    return _TableKernels(cpu_name(portable), norm, _C.CPU_STEP_BLOCK, adamw, _C.CPU_STEP_BLOCK)


def triton() -> StepKernels:
    from gradbuf.kernels import adamw, norm

    return _TableKernels("triton", norm.launch, norm.BLOCK, adamw.launch, adamw.BLOCK)


def native(device: torch.device) -> StepKernels:
    if device.type == "cpu":
        return cpu()
    return triton() if _devices.triton_serves(device) else StepKernels()


def verify(kernels: StepKernels, device: torch.device) -> None:
    """Raises unless AdamW gives exactly the reference's result, and the norm nearly so."""
    # Longer than a block, so that both the full and the masked path run. Not random: the
    # generators belong to the user's program.
    wave = torch.arange(8192 + 37, dtype=torch.float32, device=device).sin()
    one, plain = wave.new_ones(()), StepKernels()
    coefficients = upload([[0.5, 0.99, 0.1, 0.9, 0.1, 0.01, 1.5, 1e-3]], torch.float32, device)
    with _devices.made_current(device):
        grads = [wave, wave[1:]]
        # The order of the additions differs, and each rounds by 2^-24.
        if not torch.allclose(kernels.norm(grads, one), plain.norm(grads, one), rtol=1e-5):
            raise RuntimeError(f"the {kernels.name} norm kernel is wrong on {device}")
        for dtype in DTYPES:
            rows = []
            for candidate in (kernels, plain):
                # The first weights have been edited.
                weight = torch.cat([-wave[:99], wave[99:]]).to(dtype)
                master = weight if dtype == torch.float32 else wave.clone()
                rows.append(AdamRow(wave.cos(), weight, master, wave / 3, wave.square()))
                candidate.adamw(rows[-1:], coefficients, one)
            if not all(map(torch.equal, *rows)):
                raise RuntimeError(
                    f"the {kernels.name} AdamW kernel is wrong on {device} for {dtype}"
                )


@functools.cache
def select(device: torch.device) -> StepKernels:
    return verified_or(StepKernels, native, verify, device)
