"""One Triton launch that reads many fp32 gradients, for their norm and their number of zeros.

csrc/kernels/step_kernel.cpp builds the table, one row of int64 per tensor:

    first block | numel | address
"""

import torch
import triton
import triton.language as tl

from gradbuf.kernels.common import find_row, pointer

# Not yet tuned on a GPU.
BLOCK = 8192
OPTIONS = {"num_warps": 8}

_COLUMNS = tl.constexpr(3)


@triton.jit
def _measure(
    grad: tl.tensor, count: tl.tensor, factor: tl.tensor, result: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets = tl.arange(0, BLOCK)
    values = tl.load(grad + offsets, mask=offsets < count, other=0.0)
    scaled = values * factor
    tl.store(result, tl.sum(scaled * scaled))
    tl.store(result + 1, tl.sum(tl.where((values == 0.0) & (offsets < count), 1.0, 0.0)))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["factor"])
def norm_kernel(
    table: tl.tensor, rows: tl.int32, factor: tl.tensor, partials: tl.tensor, BLOCK: tl.constexpr
) -> None:
    block = tl.program_id(0).to(tl.int64)
    row = table + find_row(table, rows, block, _COLUMNS) * _COLUMNS
    start = (block - tl.load(row)) * BLOCK
    remaining = tl.load(row + 1) - start
    address = tl.load(row + 2)
    by = tl.load(factor)
    # One result per block. Atomic additions would make the sum depend on the blocks' order.
    result = partials + 2 * block
    if (remaining >= BLOCK) & (address % 16 == 0):
        _measure(pointer(address, tl.float32, True) + start, BLOCK, by, result, BLOCK)
    else:
        count = tl.minimum(remaining, BLOCK).to(tl.int32)
        _measure(pointer(address, tl.float32, False) + start, count, by, result, BLOCK)


def launch(table: torch.Tensor, blocks: int, factor: torch.Tensor) -> torch.Tensor:
    """Returns, for each block, the sum of (gradient * factor) ** 2 and the number of zeros."""
    partials = torch.empty((blocks, 2), dtype=torch.float32, device=table.device)
    norm_kernel[(blocks,)](table, table.shape[0], factor, partials, BLOCK, **OPTIONS)
    return partials
