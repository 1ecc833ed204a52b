"""Two Triton launches that read many fp32 gradients, for their norm and their number of zeros.

csrc/kernels/step_kernel.cpp builds the table, one row of int64 per tensor:

    first block | numel | address | the bits of its weight in the sums, a float64
"""

import torch
import triton
import triton.language as tl

from gradbuf.kernels.common import WARPS, find_row, pointer
from gradbuf.kernels.decision_reference import Message

# Not yet tuned on a GPU.
BLOCK = 8192
OPTIONS = {"num_warps": WARPS}
# The sums of this many blocks are added at a time.
TOTAL_BLOCK = 2048

_COLUMNS = tl.constexpr(4)
_REFUSED = tl.constexpr(Message.REFUSED.value)
_TOKENS = tl.constexpr(Message.TOKENS.value)


@triton.jit
def _measure(
    grad: tl.tensor, count: tl.tensor, factor: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    offsets = tl.arange(0, BLOCK)
    values = tl.load(grad + offsets, mask=offsets < count, other=0.0)
    scaled = values * factor
    return tl.sum(scaled * scaled), tl.sum(tl.where((values == 0.0) & (offsets < count), 1.0, 0.0))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["scaled_by"])
def norm_kernel(
    table: tl.tensor, rows: tl.int32, scaled_by: tl.tensor, partials: tl.tensor, BLOCK: tl.constexpr
) -> None:
    block = tl.program_id(0).to(tl.int64)
    row = table + find_row(table, rows, block, _COLUMNS) * _COLUMNS
    start = (block - tl.load(row)) * BLOCK
    remaining = tl.load(row + 1) - start
    address = tl.load(row + 2)
    weight = tl.load(row + 3).to(tl.float64, bitcast=True)
    by = tl.div_rn(1.0, tl.load(scaled_by).to(tl.float32))
    if (remaining >= BLOCK) & (address % 16 == 0):
        squares, zeros = _measure(pointer(address, tl.float32, True) + start, BLOCK, by, BLOCK)
    else:
        # In parts, since a whole block of masked accesses would set the kernel's register count.
        grad, count = pointer(address, tl.float32, False) + start, tl.minimum(remaining, BLOCK)
        squares, zeros, done = 0.0, 0.0, count * 0
        while done < count:
            more_squares, more_zeros = _measure(grad + done, count - done, by, BLOCK // 4)
            squares += more_squares
            zeros += more_zeros
            done += BLOCK // 4
    # One result per block. Atomic additions would make the sum depend on the blocks' order.
    tl.store(partials + 2 * block, squares.to(tl.float64) * weight)
    tl.store(partials + 2 * block + 1, zeros.to(tl.float64) * weight)


@triton.jit(do_not_specialize=["blocks", "stage"], do_not_specialize_on_alignment=["message"])
def total_kernel(
    partials: tl.tensor, blocks: tl.int32, message: tl.tensor, stage: tl.int32, BLOCK: tl.constexpr
) -> None:
    pair = tl.arange(0, 2)
    sums = tl.zeros((BLOCK, 2), tl.float64)
    first = blocks * 0
    while first < blocks:
        block = (first + tl.arange(0, BLOCK))[:, None]
        sums += tl.load(partials + 2 * block + pair[None, :], mask=block < blocks, other=0.0)
        first += BLOCK
    tl.store(message + pair, tl.sum(sums, 0))
    count = tl.load(message + _TOKENS + stage)
    valid = (count >= 0.0) & (count < float("inf"))
    tl.store(message + _REFUSED, 1.0, mask=valid == 0)


def launch(table: torch.Tensor, blocks: int, scaled_by: torch.Tensor) -> torch.Tensor:
    """Returns two weighted sums for each block: of (gradient / scaled_by) ** 2, and of zeros."""
    partials = torch.empty((blocks, 2), dtype=torch.float64, device=table.device)
    norm_kernel[(blocks,)](table, table.shape[0], scaled_by, partials, BLOCK, **OPTIONS)
    return partials


def launch_total(partials: torch.Tensor, message: torch.Tensor, stage: int) -> None:
    """As decision_reference.total()."""
    total_kernel[(1,)](partials, partials.shape[0], message, stage, TOTAL_BLOCK, **OPTIONS)
