"""One Triton launch that overwrites, adds to, rescales, zero-fills or casts many tensors.

csrc/kernels/kernel.cpp builds the table, one row of int64 per tensor:

    first block | dst address | src address, or 0 | numel | op | divisor
"""

import torch
import triton
import triton.language as tl

from gradbuf.kernels.common import DTYPES, find_row, narrow, widen
from gradbuf.kernels.reference import Op

# 16 elements a thread: two to four 128-bit loads in flight. Not yet tuned on a GPU.
BLOCK = 4096
# Without fusion, the kernel rounds exactly as the reference does.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}

_COLUMNS = tl.constexpr(6)
_OVERWRITE = tl.constexpr(Op.OVERWRITE.value)
_ADD = tl.constexpr(Op.ADD.value)
_ADD_DIVIDED = tl.constexpr(Op.ADD_DIVIDED.value)
_MERGE = tl.constexpr(Op.MERGE.value)
_MERGE_ZEROS = tl.constexpr(Op.MERGE_ZEROS.value)
_CAST = tl.constexpr(Op.CAST.value)
_MULTIPLY = tl.constexpr(Op.MULTIPLY.value)


@triton.jit
def _update(
    dst: tl.tensor,
    src: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    has_src: tl.tensor,
    op: tl.tensor,
    divisor: tl.tensor,
    SOURCE: tl.constexpr,
) -> None:
    # Masks in place of branches let both loads be in flight at once. An overwritten slot is never
    # read, so it costs no bandwidth and its NaNs do not survive.
    src_count = tl.where(has_src, count, 0)
    given = tl.load(src + offsets, mask=offsets < tl.where(op != _CAST, src_count, 0), other=0.0)
    old = tl.load(dst + offsets, mask=offsets < tl.where(op != _OVERWRITE, count, 0), other=0.0)
    value = widen(given, SOURCE)
    if op == _CAST:
        underflowed = (widen(narrow(old, SOURCE), SOURCE) == 0.0) & (old != 0.0)
        sign = tl.where(underflowed, 1, 0).to(tl.uint32) << 31
        marked = (old.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)
        tl.store(src + offsets, narrow(marked, SOURCE), mask=offsets < src_count)
    else:
        if (op == _MERGE) | (op == _MERGE_ZEROS):
            kept = tl.where(op == _MERGE, value.to(tl.int32, bitcast=True) != 0, value != 0.0)
            value = tl.where(kept & (widen(narrow(old, SOURCE), SOURCE) == value), old, value)
        elif op == _MULTIPLY:
            value = old * divisor
        else:
            if op == _ADD:
                value += old
            if divisor != 1.0:
                value = tl.div_rn(value, divisor)
            if op == _ADD_DIVIDED:
                value += old
        tl.store(dst + offsets, value, mask=offsets < count)


@triton.jit(do_not_specialize=["rows"])
def accumulate_kernel(
    table: tl.tensor, rows: tl.int32, SOURCE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    block = tl.program_id(0).to(tl.int64)
    row = table + find_row(table, rows, block, _COLUMNS) * _COLUMNS
    start = (block - tl.load(row)) * BLOCK
    dst_address = tl.load(row + 1)
    src_address = tl.load(row + 2)
    remaining = tl.load(row + 3) - start
    op = tl.load(row + 4).to(tl.int32)
    divisor = tl.load(row + 5).to(tl.float32)

    has_src = src_address != 0
    offsets = tl.arange(0, BLOCK)
    # An alignment hint is a promise that nothing checks, so it is only given where it was tested.
    # A mask against an arbitrary length would rule out 128-bit accesses too.
    if (remaining >= BLOCK) & ((dst_address | src_address) % 16 == 0):
        dst = tl.multiple_of(dst_address.to(tl.pointer_type(tl.float32)), 16)
        src = tl.multiple_of(src_address.to(tl.pointer_type(SOURCE)), 16)
        _update(dst + start, src + start, offsets, BLOCK, has_src, op, divisor, SOURCE)
    else:
        any_dst = dst_address.to(tl.pointer_type(tl.float32)) + start
        any_src = src_address.to(tl.pointer_type(SOURCE)) + start
        count = tl.minimum(remaining, BLOCK).to(tl.int32)
        _update(any_dst, any_src, offsets, count, has_src, op, divisor, SOURCE)


def launch(table: torch.Tensor, blocks: int, source: torch.dtype) -> None:
    """Runs the table's rows on the current device and stream."""
    accumulate_kernel[(blocks,)](table, table.shape[0], DTYPES[source], BLOCK, **OPTIONS)
