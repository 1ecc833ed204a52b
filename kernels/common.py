"""What the Triton kernels share: conversions from and to fp32, and reading their tables.

The interpreter's own conversions of bf16 are inexact, so bf16 goes through its bits.
"""

import torch
import triton
import triton.language as tl

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# For 256 threads. A warp has 32 on NVIDIA's GPUs, and 64 on AMD's data-centre ones.
WARPS = 4 if torch.version.hip else 8


@triton.jit
def widen(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == tl.bfloat16:
        bits = value.to(tl.uint16, bitcast=True).to(tl.uint32)
        wide = (bits << 16).to(tl.float32, bitcast=True)
    else:
        wide = value.to(tl.float32)
    return wide


@triton.jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds to nearest, ties to even."""
    if DTYPE == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        high = tl.where(value == value, nearest_even, 0x7FC0)
        rounded = high.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = value.to(DTYPE)
    return rounded


@triton.jit
def find_row(
    table: tl.tensor, rows: tl.tensor, block: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Each row begins with its first block. Returns the last that starts at or before `block`."""
    low = rows * 0
    high = rows
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * COLUMNS) <= block
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def pointer(address: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """`ALIGNED` is a promise that nothing checks, so give it only where the address was tested.

    It lets a thread move four elements at once, whatever their dtype. If 16-bit elements went eight
    at a time, they would have to change threads through shared memory to meet the fp32 ones.
    """
    typed = address.to(tl.pointer_type(DTYPE))
    if ALIGNED:
        typed = tl.multiple_of(typed, DTYPE.primitive_bitwidth // 2)
    return typed
