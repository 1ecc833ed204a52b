"""One Triton launch that overwrites, adds to, rescales, zero-fills or casts many tensors.

csrc/kernels/kernel.cpp builds the table, one row of int64 per tensor:

    first block | dst address | src address, or 0 | numel | op | divisor | copy address, or 0
"""

import torch
import triton
import triton.language as tl

from gradbuf.kernels.common import DTYPES, WARPS, find_row, narrow, pointer, widen
from gradbuf.kernels.reference import Op

# 8 elements a thread, in two loads from each tensor. Not yet tuned on a GPU.
BLOCK = 2048
# Without fusion, the kernel rounds exactly as the reference does.
OPTIONS = {"num_warps": WARPS, "enable_fp_fusion": False}

_COLUMNS = tl.constexpr(7)
_OVERWRITE = tl.constexpr(Op.OVERWRITE.value)
_ADD = tl.constexpr(Op.ADD.value)
_ADD_DIVIDED = tl.constexpr(Op.ADD_DIVIDED.value)
_MERGE = tl.constexpr(Op.MERGE.value)
_MERGE_ZEROS = tl.constexpr(Op.MERGE_ZEROS.value)
_CAST = tl.constexpr(Op.CAST.value)
_MULTIPLY = tl.constexpr(Op.MULTIPLY.value)
_MERGE_ADD = tl.constexpr(Op.MERGE_ADD.value)
_MERGE_ADD_CAST = tl.constexpr(Op.MERGE_ADD_CAST.value)


@triton.jit
def _cast(value: tl.tensor, SOURCE: tl.constexpr) -> tl.tensor:
    underflowed = (widen(narrow(value, SOURCE), SOURCE) == 0.0) & (value != 0.0)
    sign = tl.where(underflowed, 1, 0).to(tl.uint32) << 31
    return narrow((value.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True), SOURCE)


@triton.jit
def _merged(old: tl.tensor, value: tl.tensor, op: tl.tensor, SOURCE: tl.constexpr) -> tl.tensor:
    kept = tl.where(op == _MERGE_ZEROS, value != 0.0, value.to(tl.int32, bitcast=True) != 0)
    return tl.where(kept & (widen(narrow(old, SOURCE), SOURCE) == value), old, value)


@triton.jit
def _divided(value: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    # For a power of two, the product is the quotient to the bit, in one instruction for eleven.
    if divisor.to(tl.int32, bitcast=True) & 0x7FFFFF == 0:
        value *= tl.div_rn(1.0, divisor)
    else:
        value = tl.div_rn(value, divisor)
    return value


@triton.jit
def _update(
    row: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    SOURCE: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    offsets = tl.arange(0, BLOCK)
    dst = pointer(tl.load(row + 1), tl.float32, ALIGNED) + start + offsets
    src = pointer(tl.load(row + 2), SOURCE, ALIGNED) + start + offsets
    copy = pointer(tl.load(row + 6), SOURCE, ALIGNED) + start + offsets
    op = tl.load(row + 4).to(tl.int32)
    divisor = tl.load(row + 5).to(tl.float32)
    # Masks in place of branches let all loads be in flight at once. An overwritten slot is never
    # read, so it costs no bandwidth and its NaNs do not survive.
    src_count = tl.where(tl.load(row + 2) != 0, count, 0)
    given = tl.load(src, mask=offsets < tl.where(op != _CAST, src_count, 0), other=0.0)
    old = tl.load(dst, mask=offsets < tl.where(op != _OVERWRITE, count, 0), other=0.0)
    shown = tl.load(copy, mask=offsets < tl.where(op >= _MERGE_ADD, count, 0), other=0.0)
    value = widen(given, SOURCE)
    if op == _CAST:
        tl.store(src, _cast(old, SOURCE), mask=offsets < src_count)
    else:
        if (op == _MERGE) | (op == _MERGE_ZEROS):
            value = _merged(old, value, op, SOURCE)
        elif op == _MULTIPLY:
            value = old * divisor
        else:
            if op >= _MERGE_ADD:
                value += _merged(old, widen(shown, SOURCE), op, SOURCE)
            elif op == _ADD:
                value += old
            value = _divided(value, divisor)
            if op == _ADD_DIVIDED:
                value += old
            elif op == _MERGE_ADD_CAST:
                tl.store(copy, _cast(value, SOURCE), mask=offsets < count)
        tl.store(dst, value, mask=offsets < count)


@triton.jit(do_not_specialize=["rows"])
def accumulate_kernel(
    table: tl.tensor, rows: tl.int32, SOURCE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    block = tl.program_id(0).to(tl.int64)
    row = table + find_row(table, rows, block, _COLUMNS) * _COLUMNS
    start = (block - tl.load(row)) * BLOCK
    remaining = tl.load(row + 3) - start
    addresses = tl.load(row + 1) | tl.load(row + 2) | tl.load(row + 6)
    # A mask against an arbitrary length would rule out 128-bit accesses.
    if (remaining >= BLOCK) & (addresses % 16 == 0):
        _update(row, start, BLOCK, SOURCE, BLOCK, True)
    else:
        # In parts, since a whole block of masked accesses would set the kernel's register count.
        count = tl.minimum(remaining, BLOCK).to(tl.int32)
        done = count * 0
        while done < count:
            _update(row, start + done, count - done, SOURCE, BLOCK // 4, False)
            done += BLOCK // 4


def launch(table: torch.Tensor, blocks: int, source: torch.dtype) -> None:
    """Runs the table's rows on the current device and stream."""
    accumulate_kernel[(blocks,)](table, table.shape[0], DTYPES[source], BLOCK, **OPTIONS)
