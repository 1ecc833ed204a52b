"""The norm and AdamW kernels against their PyTorch reference."""

import itertools
import warnings
from unittest import mock

import pytest
import torch
from support.oracle import Stack, batch, loss_of
from support.ranks import on_ranks
from support.stepping import Lockstep, assert_identical, fused

from gradbuf.kernels import step_kernels
from gradbuf.kernels.grad_kernel import DTYPES
from gradbuf.kernels.step_reference import AdamRow

KERNELS = [
    "triton",
    *(pytest.param(name, marks=pytest.mark.cpu_only) for name in ("native", "portable")),
]
SIZES = [0, 1, 7, 33, 2047, 2048, 4097, 8192, 8192 + 2048 + 5]
GUARD = 768.0


def kernels_named(name, device):
    if name == "portable":
        return step_kernels.cpu(portable=True)
    return step_kernels.triton() if name == "triton" else step_kernels.native(device)


def framed(values, shift):
    """A copy, `shift` elements off alignment, between guards in its `_base`."""
    frame = values.new_full((values.numel() + 128,), GUARD)
    return frame[64 + shift : 64 + shift + values.numel()].copy_(values)


def make_rows(rank, dtype, sizes):
    rows = []
    # Each column in turn is the misaligned one, and then none is.
    for seed, (numel, odd) in enumerate(zip(sizes * 2, itertools.cycle([5, 0, 5, 1, 2, 3, 4]))):
        grad, master, average, square = rank.randn(4, numel, seed=seed)
        weight = torch.where(rank.randn(numel, seed=99) > 1, grad, master).to(dtype)
        columns = (grad, weight, master, average, square.square())
        row = AdamRow(*(framed(values, int(odd == i)) for i, values in enumerate(columns)))
        rows.append(row._replace(master=row.weight) if dtype == torch.float32 else row)
    return rows


def assert_adamw_matches(rank, kernels, dtype, sizes, proceed=1.0):
    actual, expected = (make_rows(rank, dtype, sizes) for _ in range(2))
    coefficients = rank.randn(len(actual), 8).sigmoid()
    flag = torch.tensor(proceed, device=rank.device)
    kernels.adamw(actual, coefficients, flag)
    step_kernels.StepKernels().adamw(expected, coefficients, flag)
    frames = [[tensor._base for row in rows for tensor in row] for rows in (actual, expected)]
    assert_identical(*frames)
    return actual


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_adamw_at_every_size_and_alignment(rank, kernel, dtype):
    assert_adamw_matches(rank, kernels_named(kernel, rank.device), dtype, SIZES)


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_skipped_step_writes_nothing(rank, kernel):
    rows = assert_adamw_matches(
        rank, kernels_named(kernel, rank.device), torch.bfloat16, [4100], 0.0
    )
    assert_identical(rows, make_rows(rank, torch.bfloat16, [4100]))


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS)
def test_norm_at_every_size_and_alignment(rank, kernel):
    kernels, factor = kernels_named(kernel, rank.device), torch.tensor(0.25, device=rank.device)
    grads = [framed(rank.randn(n, seed=n).relu(), shift) for n in SIZES for shift in (0, 1)]
    for chosen in (grads, *([grad] for grad in grads)):
        actual, expected = (
            kernels.norm(chosen, factor),
            step_kernels.StepKernels().norm(chosen, factor),
        )
        # A block's sum passes through at most 200 fp32 additions, whose errors mostly cancel.
        torch.testing.assert_close(actual[0], expected[0], rtol=1e-6, atol=0)
        assert actual[1] == expected[1]


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS)
def test_norm_finds_what_is_not_finite_and_unscales_first(rank, kernel):
    kernels, factor = (
        kernels_named(kernel, rank.device),
        torch.tensor(2.0**-100, device=rank.device),
    )
    huge = torch.full((8200,), 2.0**100, device=rank.device)
    assert kernels.norm([huge], factor)[0] == 8200
    for poison, index in itertools.product([torch.inf, -torch.inf, torch.nan], [0, 8199]):
        grad = huge.clone()
        grad[index] = poison
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, in the interpreter
            assert not kernels.norm([grad], factor)[0].isfinite()


@pytest.mark.cpu_only
@on_ranks(1)
def test_results_depend_neither_on_threads_nor_on_the_processor(rank):
    grads, one = [rank.randn(n) for n in (2**18 + 3, 5, 2**16)], torch.ones(())
    alone = step_kernels.cpu(portable=True).norm(grads, one)
    torch.set_num_threads(3)
    try:
        assert torch.equal(step_kernels.cpu().norm(grads, one), alone)
        assert_adamw_matches(rank, step_kernels.cpu(), torch.bfloat16, [2**18 + 3, 5, 2**16])
    finally:
        torch.set_num_threads(1)


def train_with(rank, **options):
    module = Stack(3, torch.bfloat16)
    module.layers[1].float()
    pair = Lockstep(rank, module, fused, max_grad_norm=0.01, loss_scale=4, **options)
    for step in range(3):
        pair.step(lambda model, step=step: loss_of(model(batch(rank, step), [step % 2, 2])))
    pair.check()


@on_ranks(2)
@pytest.mark.parametrize("shard", [False, True])
def test_the_whole_optimizer_drives_the_triton_kernels(rank, shard):
    with mock.patch.object(step_kernels, "select", lambda device: step_kernels.triton()):
        train_with(rank, setup="triton", shard=shard)


@on_ranks(1)
def test_a_faulty_kernel_warns_once_and_gives_way_to_the_reference(rank):
    broken = mock.Mock(wraps=step_kernels.StepKernels(), adamw=mock.Mock())
    step_kernels.select.cache_clear()
    try:
        with mock.patch.object(step_kernels, "native", lambda device: broken):
            with pytest.warns(RuntimeWarning, match="AdamW kernel is wrong") as caught:
                train_with(rank)
    finally:
        step_kernels.select.cache_clear()
    assert len(caught) == 1


@pytest.mark.cuda
@on_ranks(1)
def test_a_tensor_of_more_than_2_to_the_31_elements(rank):
    numel = 2**31 + 8192 + 5
    grad, weight, average, square = (torch.zeros(numel, device=rank.device) for _ in range(4))
    grad[2**31 :] = 2
    one = grad.new_ones(())
    assert step_kernels.triton().norm([grad], one).tolist() == [4 * (numel - 2**31), 2**31]
    coefficients = torch.tensor([[1, 1, 1, 0, 1, 1, 1, 2.0]], device=rank.device)
    step_kernels.triton().adamw([AdamRow(grad, weight, weight, average, square)], coefficients, one)
    assert not weight[: 2**31].any() and (weight[2**31 :] == -0.5).all()
