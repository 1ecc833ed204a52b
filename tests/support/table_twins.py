"""Quick twins of the Triton kernels for the simulated device, where the interpreter takes 100 times
as long. They get the same tables, in the same launches, and run the CPU's kernels on the addresses.
"""

import ctypes

import torch
from simulator import build

from gradbuf import _C
from gradbuf.kernels import grad_kernel, step_kernels
from gradbuf.kernels.reference import Op


def _launch(name, *read):
    library = build.load()
    library.launch(name)
    for tensor in read:
        library.touch(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, False)
    return [library.host_alias(tensor) for tensor in read]


def _touch(address, numel, dtype, write):
    build.load().touch(address, address + numel * dtype.itemsize, write)


def _tensor_at(address, numel, dtype, write):
    _touch(address, numel, dtype, write)
    memory = (ctypes.c_char * (numel * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype)


def _accumulate(table, blocks, source):
    (rows,) = _launch("accumulate", table)
    writes = []
    for _, dst, src, numel, op, divisor in rows.tolist():
        casts = op == Op.CAST.value
        slot = _tensor_at(dst, numel, torch.float32, write=not casts)
        writes.append((slot, _tensor_at(src, numel, source, casts) if src else None, op, divisor))
    _C.cpu_kernel(False).run(writes)


def _norm(table, blocks, factor):
    partials = table.new_empty((blocks, 2), dtype=torch.float32)
    rows, factor = _launch("norm", table, factor)
    for _, numel, grad in rows.tolist():
        _touch(grad, numel, torch.float32, write=False)
    _touch(partials.data_ptr(), partials.numel(), torch.float32, write=True)
    build.load().host_alias(partials).copy_(_C.cpu_norm(False, rows, blocks, factor))
    return partials


def _adamw(table, blocks, dtype, coefficients, proceed):
    rows, coefficients, proceed = _launch("AdamW", table, coefficients, proceed)
    for _, numel, grad, weight, *state in rows.tolist():
        _touch(grad, numel, torch.float32, write=False)
        _touch(weight, numel, dtype, write=True)
        for address in state:
            _touch(address, numel, torch.float32, write=True)
    _C.cpu_adamw(False, rows, blocks, dtype, coefficients, proceed)


def install():
    """They become the default on the device. The "triton" set-up still gets the real ones."""
    name, block = "twins of triton", _C.CPU_STEP_BLOCK
    accumulate = grad_kernel.GradKernel(name, _C.table_kernel(_accumulate, block))
    step = step_kernels._TableKernels(name, _norm, block, _adamw, block)
    grad_kernel.native = lambda device: grad_kernel.cpu() if device.type == "cpu" else accumulate
    step_kernels.native = lambda device: step_kernels.cpu() if device.type == "cpu" else step
