"""The accumulate kernel in plain PyTorch: the oracle for the others, and their fallback."""

import enum

import torch


class Op(enum.IntEnum):
    """How a slot's old value enters the new one. csrc/kernels/cpu_kernel.h has these numbers."""

    OVERWRITE = 0
    ADD = 1
    ADD_DIVIDED = 2
    MERGE = 3
    MERGE_ZEROS = 4
    CAST = 5
    MULTIPLY = 6
    MERGE_ADD = 7
    MERGE_ADD_CAST = 8


OPS_WITH_COPY = (Op.MERGE_ADD, Op.MERGE_ADD_CAST)


@torch.no_grad()
def accumulate(
    dst: torch.Tensor,
    src: torch.Tensor | None,
    op: int,
    divisor: int,
    copy: torch.Tensor | None = None,
) -> None:
    """Updates the fp32 tensor `dst`, or for CAST `src`. A missing `src` stands for zeros."""
    if op in OPS_WITH_COPY:
        accumulate(dst, copy, Op.MERGE, 1)
        accumulate(dst, src, Op.ADD, divisor)
        return accumulate(dst, copy if op == Op.MERGE_ADD_CAST else None, Op.CAST, 1)
    if op == Op.CAST:
        if src is not None:
            src.copy_(dst)
            src.masked_fill_((src == 0) & (dst != 0), -0.0)
        return
    value = torch.zeros_like(dst) if src is None else src.float()
    # On CUDA, torch would turn a division by a Python number into a product with its reciprocal.
    by = dst.new_full((), divisor)
    if op == Op.OVERWRITE:
        dst.copy_(value / by)
    elif op == Op.ADD:
        dst.copy_((dst + value) / by)
    elif op == Op.ADD_DIVIDED:
        dst.add_(value / by)
    elif op == Op.MULTIPLY:
        dst.mul_(by)
    else:
        rounded = dst if src is None else dst.to(src.dtype).float()
        zeroed = (value.view(torch.int32) if op == Op.MERGE else value) == 0
        dst.copy_(torch.where((rounded == value) & ~zeroed, dst, value))
