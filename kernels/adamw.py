"""One Triton launch that unscales, clips, makes AdamW's update and writes the weights.

csrc/kernels/step_kernel.cpp builds the table, one row of int64 per tensor:

    first block | numel | addresses of the gradient, weight, master, exp_avg and exp_avg_sq | dtype

The weight's dtype is a Source of csrc/kernels/cpu_kernel.h. The moments are fp32, or all bf16 in
a launch that has a Rounding.
"""

import torch
import triton
import triton.language as tl

from gradbuf.kernels.common import WARPS, find_row, narrow, pointer, widen
from gradbuf.kernels.rounding import narrow_stochastically, noise_at, seed_and_first
from gradbuf.kernels.rounding_reference import Rounding

# 4 elements a thread, in one load from each tensor. Not yet tuned on a GPU.
BLOCK = 1024
# Without fusion, the kernel rounds exactly as the reference does.
OPTIONS = {"num_warps": WARPS, "enable_fp_fusion": False}

_COLUMNS = tl.constexpr(8)
_FLOAT = tl.constexpr(1)
_BFLOAT16 = tl.constexpr(2)
_COEFFICIENTS = tl.constexpr(8)


@triton.jit
def _update(
    row: tl.tensor,
    coefficients: tl.tensor,
    seed: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    MOMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    offsets = tl.arange(0, BLOCK)
    mask = offsets < count
    grads = pointer(tl.load(row + 2), tl.float32, ALIGNED) + start + offsets
    weights = pointer(tl.load(row + 3), DTYPE, ALIGNED) + start + offsets
    masters = pointer(tl.load(row + 4), tl.float32, ALIGNED) + start + offsets
    averages = pointer(tl.load(row + 5), MOMENTS, ALIGNED) + start + offsets
    squares = pointer(tl.load(row + 6), MOMENTS, ALIGNED) + start + offsets
    # In the order of step_reference.Coefficients.
    grad_factor = tl.load(coefficients)
    decay = tl.load(coefficients + 1)
    one_minus_beta1 = tl.load(coefficients + 2)
    beta2 = tl.load(coefficients + 3)
    one_minus_beta2 = tl.load(coefficients + 4)
    step_size = tl.load(coefficients + 5)
    root_factor = tl.load(coefficients + 6)
    eps = tl.load(coefficients + 7)

    grad = tl.load(grads, mask=mask, other=0.0)
    average = widen(tl.load(averages, mask=mask, other=0.0), MOMENTS)
    square = widen(tl.load(squares, mask=mask, other=1.0), MOMENTS)
    master = widen(tl.load(weights, mask=mask, other=0.0), DTYPE)
    if DTYPE != tl.float32:
        kept = tl.load(masters, mask=mask, other=0.0)
        master = tl.where(widen(narrow(kept, DTYPE), DTYPE) == master, kept, master)
    grad *= grad_factor
    average += (grad - average) * one_minus_beta1
    square = square * beta2 + grad * one_minus_beta2 * grad
    master = master * decay - tl.div_rn(average * step_size, tl.sqrt_rn(square) * root_factor + eps)
    if MOMENTS == tl.float32:
        tl.store(averages, average, mask=mask)
        tl.store(squares, square, mask=mask)
    else:
        indices = first + start + offsets
        tl.store(averages, narrow_stochastically(average, noise_at(seed, indices, 0)), mask=mask)
        tl.store(squares, narrow_stochastically(square, noise_at(seed, indices, 1)), mask=mask)
    if DTYPE != tl.float32:
        tl.store(masters, master, mask=mask)
    tl.store(weights, narrow(master, DTYPE), mask=mask)


@triton.jit
def _update_block(
    row: tl.tensor,
    own: tl.tensor,
    seed: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    DTYPE: tl.constexpr,
    MOMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    remaining = tl.load(row + 1) - start
    addresses = tl.load(row + 2) | tl.load(row + 3) | tl.load(row + 4)
    addresses = addresses | tl.load(row + 5) | tl.load(row + 6)
    # A mask against an arbitrary length would rule out 128-bit accesses.
    if (remaining >= BLOCK) & (addresses % 16 == 0):
        _update(row, own, seed, first, start, BLOCK, DTYPE, MOMENTS, BLOCK, True)
    else:
        # In parts, since a whole block of masked accesses would set the kernel's register count.
        count = tl.minimum(remaining, BLOCK).to(tl.int32)
        done = count * 0
        while done < count:
            _update(
                row, own, seed, first, start + done, count - done, DTYPE, MOMENTS, BLOCK // 4, False
            )
            done += BLOCK // 4


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["coefficients", "proceed"])
def adamw_kernel(
    table: tl.tensor,
    rows: tl.int32,
    coefficients: tl.tensor,
    proceed: tl.tensor,
    keys: tl.tensor,
    steps: tl.tensor,
    MOMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if tl.load(proceed) != 0.0:
        block = tl.program_id(0).to(tl.int64)
        index = find_row(table, rows, block, _COLUMNS)
        row = table + index * _COLUMNS
        own = coefficients + index * _COEFFICIENTS
        start = (block - tl.load(row)) * BLOCK
        seed, first = 0, 0
        if MOMENTS != tl.float32:
            seed, first = seed_and_first(keys, steps, index)
        dtype = tl.load(row + 7)
        if dtype == _FLOAT:
            _update_block(row, own, seed, first, start, tl.float32, MOMENTS, BLOCK)
        elif dtype == _BFLOAT16:
            _update_block(row, own, seed, first, start, tl.bfloat16, MOMENTS, BLOCK)
        else:
            _update_block(row, own, seed, first, start, tl.float16, MOMENTS, BLOCK)


def launch(
    table: torch.Tensor,
    blocks: int,
    coefficients: torch.Tensor,
    proceed: torch.Tensor,
    rounding: Rounding | None,
) -> None:
    """Nothing is read or written if `proceed` holds zero."""
    moments = (None, None, tl.float32) if rounding is None else (*rounding, tl.bfloat16)
    adamw_kernel[(blocks,)](
        table, table.shape[0], coefficients, proceed, *moments, BLOCK, **OPTIONS
    )
