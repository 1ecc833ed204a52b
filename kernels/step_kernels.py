"""Chooses the optimizer's kernels for a device, and checks them there before they are trusted."""

import array
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gradbuf import _C, _devices
from gradbuf.kernels import decision_reference, rounding_reference, step_reference
from gradbuf.kernels.decision_reference import AdamSchedule, Evidence, Outcome
from gradbuf.kernels.grad_kernel import DTYPES, cpu_name, verified_or
from gradbuf.kernels.rounding_reference import Rounding
from gradbuf.kernels.step_reference import AdamColumns, AdamRow, Coefficients
from gradbuf.kernels.uploads import kept_table, upload

Decided = tuple[torch.Tensor, torch.Tensor | None]
# Takes the fp32 coefficients, with a row for each tensor, and the float64 flag to proceed. bf16
# moments need a Rounding.
AdamUpdate = Callable[[torch.Tensor, torch.Tensor, Rounding | None], None]


def _reference_adamw(
    of: AdamColumns, coefficients: torch.Tensor, proceed: torch.Tensor, rounding: Rounding | None
) -> None:
    for index, (*row, own) in enumerate(zip(*of, coefficients, strict=True)):
        noise = None if rounding is None else rounding_reference.noise(rounding, index, row[0])
        step_reference.adamw(AdamRow(*row), Coefficients(*own), proceed, noise)


@dataclass
class StepKernels:
    """The reference. All run on the current device and stream."""

    name: str = "pytorch reference"
    total: Callable[[torch.Tensor, torch.Tensor, int], None] = decision_reference.total
    decide: Callable[[Evidence, AdamSchedule | None], Decided] = decision_reference.decide

    def norm(
        self, grads: Sequence[torch.Tensor], weights: Sequence[float], scaled_by: torch.Tensor
    ) -> torch.Tensor:
        """Returns pairs of weighted sums, as step_reference.norm() gives them, for total()."""
        pairs = zip(grads, weights, strict=True)
        sums = [step_reference.norm(grad, scaled_by) * weight for grad, weight in pairs]
        return torch.stack(sums) if sums else scaled_by.new_empty((0, 2), dtype=torch.float64)

    def squares(
        self, grads: Sequence[torch.Tensor], weights: Sequence[float], scaled_by: torch.Tensor
    ) -> torch.Tensor:
        """Returns the first of those sums for each gradient by itself."""
        return self.norm(grads, weights, scaled_by)[:, 0]

    def plan_adamw(self, of: AdamColumns, moments: torch.dtype) -> AdamUpdate | None:
        """None if a row is unfit. The caller keeps the tensors until it has run the update."""
        return None if _C.unfit_adam_rows(of, moments) else functools.partial(_reference_adamw, of)

    def adamw(
        self,
        of: AdamColumns,
        coefficients: torch.Tensor,
        proceed: torch.Tensor,
        rounding: Rounding | None = None,
    ) -> None:
        update = self.plan_adamw(of, torch.float32 if rounding is None else torch.bfloat16)
        assert update is not None
        update(coefficients, proceed, rounding)


@dataclass(kw_only=True)
class _TableKernels(StepKernels):
    launch_norm: Callable[[torch.Tensor, int, torch.Tensor], torch.Tensor]
    launch_adamw: Callable[[torch.Tensor, int, torch.Tensor, torch.Tensor, Rounding | None], None]
    norm_block: int
    adamw_block: int

    def norm(
        self, grads: Sequence[torch.Tensor], weights: Sequence[float], scaled_by: torch.Tensor
    ) -> torch.Tensor:
        table, blocks = _C.norm_table(grads, weights, self.norm_block)
        if blocks == 0:
            return super().norm([], [], scaled_by)
        return self.launch_norm(kept_table(table, len(grads), scaled_by.device), blocks, scaled_by)

    def squares(
        self, grads: Sequence[torch.Tensor], weights: Sequence[float], scaled_by: torch.Tensor
    ) -> torch.Tensor:
        by_block = self.norm(grads, weights, scaled_by)[:, 0]
        if by_block.numel() == 0:
            return by_block.new_zeros(len(grads))
        blocks = array.array("q", [-(-grad.numel() // self.norm_block) for grad in grads])
        lengths = kept_table(blocks.tobytes(), 1, scaled_by.device)[0]
        # index_add_() adds in no fixed order on a GPU. Without `unsafe`, the host reads `lengths`.
        return torch.segment_reduce(by_block, "sum", lengths=lengths, unsafe=True, initial=0)

    def plan_adamw(self, of: AdamColumns, moments: torch.dtype) -> AdamUpdate | None:
        if (packed := _C.adam_table(of, moments, self.adamw_block)) is None:
            return None
        table, blocks = packed
        if blocks == 0:
            return lambda *_: None
        on_device = kept_table(table, len(of.grads), of.grads[0].device)
        return functools.partial(self.launch_adamw, on_device, blocks)


def cpu(portable: bool = False) -> StepKernels:
    return _TableKernels(
        cpu_name(portable),
        total=_C.cpu_total,
        decide=_C.cpu_decide,
        launch_norm=functools.partial(_C.cpu_norm, portable),
        launch_adamw=functools.partial(_C.cpu_adamw, portable),
        norm_block=_C.CPU_STEP_BLOCK,
        adamw_block=_C.CPU_STEP_BLOCK,
    )


def triton() -> StepKernels:
    from gradbuf.kernels import adamw, decide, norm

    return _TableKernels(
        "triton",
        total=norm.launch_total,
        decide=decide.launch,
        launch_norm=norm.launch,
        launch_adamw=adamw.launch,
        norm_block=norm.BLOCK,
        adamw_block=adamw.BLOCK,
    )


def native(device: torch.device) -> StepKernels:
    if device.type == "cpu":
        return cpu()
    return triton() if _devices.triton_serves(device) else StepKernels()


def _decided(kernels: StepKernels, wave: torch.Tensor) -> list[torch.Tensor]:
    """For a clipped step, by which the loss scale grows."""

    def vector(*values: float) -> torch.Tensor:
        return upload(values, torch.float64, wave.device)

    message, state = vector(0, 0, 0, 0, 3), vector(4, 1, 1)
    kernels.total(kernels.norm([wave, wave[1:]], [1, 0.5], state[0]), message, 0)
    evidence = Evidence(message, 1, vector(2, 4, 1, 1, 2, 0.5, 2, 2), state[0], state, vector(5, 1))
    keys, steps = upload([[0, 1]], torch.int64, wave.device), wave.new_full((2,), 6)
    schedule = AdamSchedule(vector(0.1, 0.9, 0.999, 1e-8, 0.01, -1), keys, steps)
    outcome, coefficients = kernels.decide(evidence, schedule)
    assert coefficients is not None
    return [outcome, coefficients, steps]


def _updated(
    kernels: StepKernels,
    wave: torch.Tensor,
    coefficients: torch.Tensor,
    proceed: torch.Tensor,
    rounding: Rounding | None,
) -> list[torch.Tensor]:
    rows, moments = [], torch.float32 if rounding is None else torch.bfloat16
    for dtype in DTYPES:
        # The first weights have been edited.
        weight = torch.cat([-wave[:99], wave[99:]]).to(dtype)
        master = weight if dtype == torch.float32 else wave.clone()
        average, square = (wave / 3).to(moments), wave.square().to(moments)
        rows.append(AdamRow(wave.cos(), weight, master, average, square))
    columns = AdamColumns(*map(list, zip(*rows, strict=True)))
    kernels.adamw(columns, coefficients.repeat(len(rows), 1), proceed, rounding)
    return [tensor for row in rows for tensor in row]


def verify(
    kernels: StepKernels, device: torch.device, moments: torch.dtype = torch.float32
) -> None:
    """Raises unless AdamW gives exactly the reference's result, and the decision nearly so."""
    # Longer than a block, so that both the full and the masked path run. Not random: the
    # generators belong to the user's program.
    wave, plain = torch.arange(8192 + 37, dtype=torch.float32, device=device).sin(), StepKernels()
    with _devices.made_current(device):
        outcome, coefficients, steps = expected = _decided(plain, wave)
        # The order of the norm's additions differs, and each rounds by 2^-24.
        close = functools.partial(torch.allclose, rtol=1e-5, atol=0)
        if not all(map(close, _decided(kernels, wave), expected)):
            raise RuntimeError(f"the {kernels.name} norm or decision kernel is wrong on {device}")
        keys = upload([[0, 5, 0], [1, 2**32 - 1, 3], [1, 7, 2**32 - 9]], torch.int64, device)
        rounding = None if moments is torch.float32 else Rounding(keys, steps)
        arguments = wave, coefficients, outcome[Outcome.PROCEED], rounding
        if not all(map(torch.equal, _updated(kernels, *arguments), _updated(plain, *arguments))):
            raise RuntimeError(f"the {kernels.name} AdamW kernel is wrong on {device}")


@functools.cache
def select(device: torch.device) -> StepKernels:
    return verified_or(StepKernels, native, verify, device)


@functools.cache
def select_for_bf16_moments(device: torch.device) -> StepKernels:
    """Apart from select(), so that a run with fp32 moments never compiles that kernel."""
    return verified_or(
        StepKernels, select, functools.partial(verify, moments=torch.bfloat16), device
    )
