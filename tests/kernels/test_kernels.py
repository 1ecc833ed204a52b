"""Every kernel gives exactly the PyTorch reference's result."""

import itertools
import warnings
from unittest import mock

import pytest
import torch
from support.oracle import Stack, Twins, batch, loss_of
from support.ranks import on_ranks
from torch.utils._pytree import tree_map_only

from gradbuf.kernels import grad_kernel, reference
from gradbuf.kernels.reference import Op

BLOCK = 4096
KERNELS = [
    "triton",
    *(pytest.param(name, marks=pytest.mark.cpu_only) for name in ("native", "portable")),
]
GUARD = 777.0


def backend_named(name, device):
    if name == "portable":
        return grad_kernel.cpu(portable=True)
    return grad_kernel.triton() if name == "triton" else grad_kernel.native(device)


def row_of(dst, src, op, divisor):
    """Where the operation takes a copy, every third element of that has been edited."""
    if op not in reference.OPS_WITH_COPY:
        return dst, src, op, divisor
    copy = dst.to(src.dtype, copy=True)
    copy[::3] = src[::3]
    return dst, src, op, divisor, copy


def assert_matches_reference(backend, rows):
    rows = [(dst, src, int(op), *rest) for dst, src, op, *rest in rows]
    expected = tree_map_only(torch.Tensor, torch.clone, rows)
    launches = backend.kernel.run(rows)
    for wanted, row in zip(expected, rows, strict=True):
        reference.accumulate(*wanted)
        torch.testing.assert_close(row, wanted, rtol=0, atol=0, equal_nan=True)
        at = {Op.CAST: 1, Op.MERGE_ADD_CAST: 4}.get(row[2])
        if at and (cast := row[at]) is not None:
            assert torch.equal(cast[cast == 0].signbit(), wanted[at][cast == 0].signbit())
    return launches


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", [*grad_kernel.DTYPES, None])
def test_every_operation_size_and_alignment(rank, kernel, dtype):
    sizes = [0, 1, 7, 9, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 5]
    rows, frames = [], []
    for seed, (numel, op, shift) in enumerate(itertools.product(sizes, Op, [0, 1, 2])):
        frame = torch.full((numel + 128,), GUARD, device=rank.device)
        start = 64 + shift // 2
        dst = frame[start : start + numel].copy_(rank.randn(numel, seed=seed))
        src = None if dtype is None else rank.randn(numel + 1, dtype=dtype)[shift % 2 :][:numel]
        if src is not None or op not in reference.OPS_WITH_COPY:
            rows.append(row_of(dst, src, op, 1 + seed % 5))
        frames.append((frame[:start], frame[start + numel :]))
    assert_matches_reference(backend_named(kernel, rank.device), rows)
    assert all((guard == GUARD).all() for pair in frames for guard in pair)


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_widened_merged_and_cast_exactly(rank, kernel, dtype):
    values = torch.arange(-(2**15), 2**15, device=rank.device).to(torch.int16).view(dtype)
    rows = [(torch.empty_like(values, dtype=torch.float32), values, Op.OVERWRITE, 1)]
    # Old values on both sides of each rounding boundary, and on it.
    half_step = 2**15 if dtype == torch.bfloat16 else 2**12
    for nudge in (0, 1, half_step - 1, half_step, half_step + 1, -half_step, -half_step - 1):
        old = (values.float().view(torch.int32) + nudge).view(torch.float32)
        rows += [(old.clone(), values, op, 1) for op in (Op.MERGE, Op.MERGE_ZEROS)]
        rows.append((old.clone(), torch.zeros_like(values), Op.MERGE_ADD_CAST, 1, values.clone()))
        rows.append((old, torch.empty_like(values), Op.CAST, 1))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, in the interpreter
        assert_matches_reference(backend_named(kernel, rank.device), rows)


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS)
def test_overwriting_leaves_nothing_of_nan(rank, kernel):
    zeroed, written = torch.full((2, BLOCK + 64), torch.nan, device=rank.device)
    rows = [(zeroed, None, Op.OVERWRITE, 1), (written, torch.ones_like(written), Op.OVERWRITE, 2)]
    assert_matches_reference(backend_named(kernel, rank.device), rows)
    assert (zeroed == 0).all() and (written == 0.5).all()


@on_ranks(1)
@pytest.mark.parametrize("op", Op)
def test_large_tensors_on_several_threads(rank, op):
    numel = 2**19 + 3
    rows = [row_of(rank.randn(numel), rank.randn(numel, seed=1, dtype=torch.bfloat16), op, 3)]
    torch.set_num_threads(3)
    try:
        assert_matches_reference(grad_kernel.native(rank.device), rows)
    finally:
        torch.set_num_threads(1)


@on_ranks(1)
def test_one_launch_per_source_dtype(rank):
    dtypes = [torch.bfloat16, None, torch.float16, torch.bfloat16, None, torch.float16]
    rows = [(rank.randn(9), d and rank.randn(9, dtype=d), Op.ADD, 2) for d in dtypes]
    assert assert_matches_reference(grad_kernel.triton(), rows) == 2


@on_ranks(2)
def test_one_launch_per_bucket_and_one_for_the_casts(rank):
    def program(model, step):
        loss_of(model(batch(rank, step), [0, 1, 3, 4])).backward()

    reports = Twins(rank, Stack(dtype=torch.bfloat16), "triton").train(program)
    assert [report.kernel_launches for report in reports] == [6 + 1] * 4


@pytest.mark.cuda
@on_ranks(1)
def test_a_tensor_of_more_than_2_to_the_31_elements(rank):
    src = torch.ones(2**31 + BLOCK + 5, dtype=torch.bfloat16, device=rank.device)
    src[2**31 :] = 3
    dst = torch.zeros_like(src, dtype=torch.float32)
    grad_kernel.triton().kernel.run([(dst, src, int(Op.OVERWRITE), 2)])
    assert dst[: 2**31].min() == dst[: 2**31].max() == 0.5
    assert (dst[2**31 :] == 1.5).all()


def broken_backend(device):
    return grad_kernel.GradKernel("broken", grad_kernel._C.reference_kernel(lambda *row: None))


@on_ranks(2)
@pytest.mark.parametrize("fault", ["wrong result", "no triton"])
def test_a_faulty_kernel_warns_once_and_gives_way_to_the_reference(rank, fault):
    native = (
        broken_backend if fault == "wrong result" else mock.Mock(side_effect=ImportError(fault))
    )
    grad_kernel.select.cache_clear()
    try:
        with (
            mock.patch.object(grad_kernel, "native", native),
            pytest.warns(RuntimeWarning) as caught,
        ):
            Twins(rank, Stack())
            twins = Twins(rank, Stack(dtype=torch.bfloat16))
    finally:
        grad_kernel.select.cache_clear()
    assert ["not usable" in str(warning.message) for warning in caught] == [True]
    reports = twins.train(lambda model, step: loss_of(model(batch(rank), [step, 5])).backward())
    assert reports[-1].kernel == "pytorch reference"
