"""Quick twins of the Triton kernels for the simulated device, where the interpreter takes 100 times
as long. They get the same tables, in the same launches, and run the CPU's kernels on the addresses.
"""

import ctypes

import torch
from simulator import build

from gradbuf import _C
from gradbuf.kernels import decision_reference, grad_kernel, step_kernels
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
    for _, dst, src, numel, op, divisor, copy in rows.tolist():
        casts = op == Op.CAST.value
        slot = _tensor_at(dst, numel, torch.float32, write=not casts)
        write = (slot, _tensor_at(src, numel, source, casts) if src else None, op, divisor)
        recasts = op == Op.MERGE_ADD_CAST.value
        writes.append((*write, _tensor_at(copy, numel, source, recasts)) if copy else write)
    _C.cpu_kernel(False).run(writes)


def _on_device(result, like):
    """As if the running launch had written it."""
    tensor = like.new_empty(result.shape, dtype=result.dtype)
    _touch(tensor.data_ptr(), tensor.numel(), tensor.dtype, write=True)
    build.load().host_alias(tensor).copy_(result)
    return tensor


def _norm(table, blocks, scaled_by):
    rows, scaled_by = _launch("norm", table, scaled_by)
    for _, numel, grad, _ in rows.tolist():
        _touch(grad, numel, torch.float32, write=False)
    return _on_device(_C.cpu_norm(False, rows, blocks, scaled_by), table)


def _total(partials, message, stage):
    on_host = _launch("total", partials, message)
    _touch(message.data_ptr(), message.numel(), message.dtype, write=True)
    decision_reference.total(*on_host, stage)


def _decide(evidence, schedule):
    message, stages, *vectors = evidence
    on_host, *read = _launch("decide", message, *vectors, *schedule or ())
    if schedule is not None:
        _touch(schedule.steps.data_ptr(), schedule.steps.numel(), torch.float32, write=True)
        schedule = type(schedule)(*read[len(vectors) :])
    evidence = type(evidence)(on_host, stages, *read[: len(vectors)])
    results = decision_reference.decide(evidence, schedule)
    return [result if result is None else _on_device(result, message) for result in results]


def _adamw(table, blocks, coefficients, proceed, rounding):
    rows, coefficients, proceed, *read = _launch(
        "AdamW", table, coefficients, proceed, *rounding or ()
    )
    for _, numel, grad, weight, master, *moments, source in rows.tolist():
        _touch(grad, numel, torch.float32, write=False)
        _touch(weight, numel, grad_kernel.DTYPES[source - 1], write=True)
        _touch(master, numel, torch.float32, write=True)
        for address in moments:
            _touch(address, numel, torch.bfloat16 if rounding else torch.float32, write=True)
    _C.cpu_adamw(False, rows, blocks, coefficients, proceed, tuple(read) or None)


def install():
    """They become the default on the device. The "triton" set-up still gets the real ones."""
    name, block = "twins of triton", _C.CPU_STEP_BLOCK
    accumulate = grad_kernel.GradKernel(name, _C.table_kernel(_accumulate, block))
    step = step_kernels._TableKernels(
        name,
        _total,
        _decide,
        launch_norm=_norm,
        launch_adamw=_adamw,
        norm_block=block,
        adamw_block=block,
    )
    grad_kernel.native = lambda device: grad_kernel.cpu() if device.type == "cpu" else accumulate
    step_kernels.native = lambda device: step_kernels.cpu() if device.type == "cpu" else step
