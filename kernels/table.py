"""Finds a block's row in a table whose rows each begin with their first block."""

import triton
import triton.language as tl


@triton.jit
def find_row(
    table: tl.tensor, rows: tl.tensor, block: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Returns the number of the last row that starts at or before the block: never an empty one."""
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
    """`ALIGNED` is a promise that nothing checks, so give it only where the address was tested."""
    typed = address.to(tl.pointer_type(DTYPE))
    if ALIGNED:
        typed = tl.multiple_of(typed, 16)
    return typed
