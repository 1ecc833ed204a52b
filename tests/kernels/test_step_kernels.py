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
from gradbuf.kernels.decision_reference import AdamSchedule, Evidence, Outcome
from gradbuf.kernels.grad_kernel import DTYPES
from gradbuf.kernels.rounding_reference import LARGEST, Rounding
from gradbuf.kernels.step_reference import AdamColumns, AdamRow

KERNELS = [
    "triton",
    *(pytest.param(name, marks=pytest.mark.cpu_only) for name in ("native", "portable")),
]
SIZES = [0, 1, 7, 33, 2047, 2048, 4097, 8192, 8192 + 2048 + 5]
GUARD = 768.0


def kernels_named(name, device):
    if name == "reference":
        return step_kernels.StepKernels()
    if name == "portable":
        return step_kernels.cpu(portable=True)
    return step_kernels.triton() if name == "triton" else step_kernels.native(device)


def framed(values, shift):
    """A copy, `shift` elements off alignment, between guards in its `_base`."""
    frame = values.new_full((values.numel() + 128,), GUARD)
    return frame[64 + shift : 64 + shift + values.numel()].copy_(values)


def make_rows(rank, dtype, sizes, moments=torch.float32):
    rows = []
    # Each column in turn is the misaligned one, and then none is.
    for seed, (numel, odd) in enumerate(zip(sizes * 2, itertools.cycle([5, 0, 5, 1, 2, 3, 4]))):
        grad, master, average, square = rank.randn(4, numel, seed=seed)
        # Some of the second half have been edited.
        edited = (rank.randn(numel, seed=99) > 1) & (
            torch.arange(numel, device=rank.device) >= numel // 2
        )
        weight = torch.where(edited, grad, master).to(dtype)
        columns = (grad, weight, master, average.to(moments), square.square().to(moments))
        row = AdamRow(*(framed(values, int(odd == i)) for i, values in enumerate(columns)))
        rows.append(row._replace(master=row.weight) if dtype == torch.float32 else row)
    return rows


def columns_of(rows):
    return AdamColumns(*map(list, zip(*rows, strict=True)))


def vector(rank, values):
    return torch.tensor(values, dtype=torch.float64, device=rank.device)


def norm_of(kernels, grads, scaled_by, weight=1.0):
    message = scaled_by.new_zeros(5, dtype=torch.float64)
    kernels.total(kernels.norm(grads, [weight] * len(grads), scaled_by), message, 0)
    return message[:2]


def rounding_for(rank, rows, step=3):
    """Indices pass 2^32 inside the third row."""
    keys = [[row % 2, 2**32 - 1 - 1234567 * row, row * (2**31 - 2)] for row in range(rows)]
    steps = torch.tensor([step, 2.0**24], device=rank.device)
    return Rounding(torch.tensor(keys, device=rank.device), steps)


def assert_adamw_matches(rank, kernels, dtypes, sizes, proceed=1.0, moments=torch.float32):
    actual, expected = (
        [row for dtype in dtypes for row in make_rows(rank, dtype, sizes, moments)]
        for _ in range(2)
    )
    coefficients, flag = rank.randn(len(actual), 8).sigmoid(), vector(rank, proceed)
    rounding = rounding_for(rank, len(actual)) if moments == torch.bfloat16 else None
    kernels.adamw(columns_of(actual), coefficients, flag, rounding)
    step_kernels.StepKernels().adamw(columns_of(expected), coefficients, flag, rounding)
    frames = [[tensor._base for row in rows for tensor in row] for rows in (actual, expected)]
    assert_identical(*frames)
    return actual


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS)
def test_adamw_at_every_size_alignment_and_dtype_in_one_launch(rank, kernel):
    assert_adamw_matches(rank, kernels_named(kernel, rank.device), DTYPES, SIZES)


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS)
def test_adamw_with_bf16_moments(rank, kernel):
    # The interpreter is slow, and Triton's blocks are smaller than the CPU's.
    sizes = [0, 33, 1024 + 256 + 5, 1024] if kernel == "triton" else SIZES
    kernels = kernels_named(kernel, rank.device)
    assert_adamw_matches(rank, kernels, DTYPES, sizes, moments=torch.bfloat16)


def rounded_by(rank, kernels, values, step=3):
    """What is stored for a first moment of `values`, and for a second one of their squares."""
    grad = values.to(rank.device)
    weight, moments = torch.zeros_like(grad), grad.new_zeros((2, *grad.shape), dtype=torch.bfloat16)
    coefficients = torch.tensor([[1, 1, 1, 0, 1, 0, 1, 1.0]], device=rank.device)
    columns = columns_of([AdamRow(grad, weight, weight, *moments)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, in the interpreter
        kernels.adamw(columns, coefficients, vector(rank, 1), rounding_for(rank, 1, step))
    return moments.cpu().float()


@on_ranks(1)
@pytest.mark.parametrize("kernel", [*KERNELS, "reference"])
def test_rounding_keeps_what_is_finite_infinite_not_a_number_or_exact(rank, kernel):
    largest, tiny = torch.finfo(torch.float32).max, 2.0**-133
    kept = torch.tensor([0, 1.5, tiny, LARGEST, torch.inf, torch.nan])
    # A GPU's NaN has all bits set, so any carry would leave it.
    kept = torch.cat([kept, torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)])
    values, expected = (
        torch.cat([own := torch.cat([kept, torch.tensor([last])]), -own]).repeat(65)[:-3]
        for last in (largest, LARGEST)
    )
    kernels = kernels_named(kernel, rank.device)
    average, _ = rounded_by(rank, kernels, values)
    torch.testing.assert_close(average, expected, rtol=0, atol=0, equal_nan=True)
    _, square = rounded_by(rank, kernels, torch.tensor([1.844e19, 2e19, torch.nan]).repeat(11))
    expected = torch.tensor([LARGEST, torch.inf, torch.nan]).repeat(11)
    torch.testing.assert_close(square, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.cpu_only
@on_ranks(1)
def test_roundings_are_unbiased_and_independent(rank):
    value = torch.tensor(-1.2345)
    exact = torch.stack([value, value * value]).view(2, 1, 1)
    steps = [rounded_by(rank, step_kernels.cpu(), value.repeat(1024), s) for s in range(1024)]
    errors = (torch.stack(steps, dim=1) - exact).double()
    assert errors.abs().max() < 2**-7
    errors /= errors.std((1, 2), keepdim=True)

    def assert_noise(values):
        # The steps are the independent samples. A step's elements are independent only in pairs.
        by_step = values.mean(1)
        assert by_step.mean().abs() < 5 * by_step.std() / len(by_step) ** 0.5

    assert_noise(errors[0] * errors[1])
    for own in errors:
        assert_noise(own)
        # An element's errors add up as a random walk. The deviation of 1,024 such sums is itself
        # off by 2.2%.
        assert own.sum(0).std() == pytest.approx(32, rel=0.11)
        for lag, dim in itertools.product((1, 2, 3, 8, 256), (0, 1)):
            assert_noise(own * own.roll(lag, dim))


@pytest.mark.cpu_only
@on_ranks(1)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rare_values_among_ordinary_ones_with_bf16_moments(rank, dtype):
    """The CPU's loop has a short cut for sixteen unedited, finite elements."""
    bits = [0x3F808000, 0x3F818000, 0x3F807FFF, 0x7F7F0001, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF, 0]
    rare = torch.tensor(bits, dtype=torch.int32).view(torch.float32)
    rare = torch.cat([rare, -rare])
    # Masters that are ties, and the weights on either side of them.
    near = torch.tensor([1, 1 + 2**-7, 1 + 2**-6, 0, -0.0, torch.inf, torch.nan])
    pairs = torch.cartesian_prod(rare, near)
    results = []
    for kernels in (step_kernels.cpu(), step_kernels.StepKernels()):
        rows = []
        for column in (0, 2, 3, 4):
            grad, master, average, square = rank.randn(4, 37 * len(pairs))
            row = [grad, master.to(dtype), master, average.bfloat16(), square.square().bfloat16()]
            if column == 2:
                row[1][::37] = pairs[:, 1]
            row[column][::37] = pairs[:, 0]
            rows.append(AdamRow(*row))
        rows = [row._replace(master=row.weight) if dtype == torch.float32 else row for row in rows]
        coefficients = torch.tensor(4 * [[1, 1, 1, 0.999, 0.5, 1e-3, 1, 1e-8]])
        coefficients[1:, 2] = 0.1
        kernels.adamw(columns_of(rows), coefficients, vector(rank, 1), rounding_for(rank, 4))
        results.append(rows)
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("moments", [torch.float32, torch.bfloat16], ids=str)
def test_a_skipped_step_writes_nothing(rank, kernel, moments):
    rows = assert_adamw_matches(
        rank, kernels_named(kernel, rank.device), [torch.bfloat16], [4100], 0.0, moments
    )
    assert_identical(rows, make_rows(rank, torch.bfloat16, [4100], moments))


@on_ranks(1)
@pytest.mark.parametrize("kernel", [*KERNELS, "reference"])
def test_the_squares_of_each_gradient(rank, kernel):
    kernels, scale = kernels_named(kernel, rank.device), vector(rank, 4)
    for sizes in ([0, 8192 + 5, 0, 0, 7, 8192, 0], [0, 0]):
        grads, weights = [rank.randn(n, seed=n) for n in sizes], range(1, 1 + len(sizes))
        wanted = [w * (g.double() / 4).square().sum() for g, w in zip(grads, weights, strict=True)]
        actual = kernels.squares(grads, list(weights), scale)
        torch.testing.assert_close(actual, torch.stack(wanted), rtol=1e-6, atol=0)


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS)
def test_norm_at_every_size_and_alignment(rank, kernel):
    kernels, scale = kernels_named(kernel, rank.device), torch.tensor(4.0, device=rank.device)
    grads = [framed(rank.randn(n, seed=n).relu(), shift) for n in SIZES for shift in (0, 1)]
    for chosen in (grads, *([grad] for grad in grads)):
        actual, expected = (
            norm_of(kernels, chosen, scale, 0.25),
            norm_of(step_kernels.StepKernels(), chosen, scale, 0.25),
        )
        # A block's sum passes through at most 200 fp32 additions, whose errors mostly cancel.
        torch.testing.assert_close(actual[0], expected[0], rtol=1e-6, atol=0)
        assert actual[1] == expected[1]


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS)
def test_norm_finds_what_is_not_finite_and_unscales_first(rank, kernel):
    kernels, scale = (
        kernels_named(kernel, rank.device),
        torch.tensor(2.0**100, device=rank.device),
    )
    huge = torch.full((8200,), 2.0**100, device=rank.device)
    assert norm_of(kernels, [huge], scale)[0] == 8200
    for poison, index in itertools.product([torch.inf, -torch.inf, torch.nan], [0, 8199]):
        grad = huge.clone()
        grad[index] = poison
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, in the interpreter
            assert not norm_of(kernels, [grad], scale)[0].isfinite()


@pytest.mark.cpu_only
@on_ranks(1)
def test_results_depend_neither_on_threads_nor_on_the_processor(rank):
    grads, one = [rank.randn(n) for n in (2**18 + 3, 5, 2**16)], torch.ones(())
    alone = norm_of(step_kernels.cpu(portable=True), grads, one)
    torch.set_num_threads(3)
    try:
        assert torch.equal(norm_of(step_kernels.cpu(), grads, one), alone)
        for moments in (torch.float32, torch.bfloat16):
            sizes = [2**18 + 3, 5, 2**16]
            assert_adamw_matches(rank, step_kernels.cpu(), [torch.bfloat16], sizes, 1.0, moments)
    finally:
        torch.set_num_threads(1)


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS[:2])
@pytest.mark.parametrize("count", [0, 5, -1, torch.inf, torch.nan])
def test_the_total_takes_any_number_of_blocks_and_refuses_a_bad_count(rank, kernel, count):
    for blocks in (0, 1, 5000):
        partials = rank.randn(blocks, 2).mul(100).round().double()
        actual, expected = (vector(rank, [0, 0, 0, 0, 7, count]) for _ in range(2))
        kernels_named(kernel, rank.device).total(partials, actual, 1)
        step_kernels.StepKernels().total(partials, expected, 1)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert actual[3] == (count not in (0, 5))


EQUAL, UNEQUAL = [2, 6, 18], [2, 6, 20]
# Each with its message, and the decision's (refused, proceed, overflowed).
DECISIONS = {
    "plain": ([9, 3, 0, 0, 0, 0], (0, 1, 0)),
    "tokens of the second stage": ([900, 3, 0, 0, 0, 12], (0, 1, 0)),
    "no gradient": ([0, 3, 0, 0, 0, 0], (0, 1, 0)),
    "infinite": ([torch.inf, 0, 0, 0, 0, 0], (0, 0, 1)),
    "not a number": ([torch.nan, 0, 0, 0, 0, 0], (0, 0, 1)),
    "aborted": ([torch.inf, 0, 1, 0, 0, 0], (0, 0, 0)),
    "raised": ([9, 0, 0, 2, 0, 0], (1, 0, 0)),
    "equal parts": ([9, 0, 0, 0, 0, 0, 2, 1, *EQUAL, *EQUAL, *EQUAL], (0, 1, 0)),
    "unequal parts": ([9, 0, 0, 0, 0, 0, 2, 1, *EQUAL, *EQUAL, *UNEQUAL], (2, 0, 0)),
    "never scaled": ([9, 0, 0, 0, 0, 0, 2, 0, *EQUAL, *EQUAL, *EQUAL], (3, 0, 0)),
}


@on_ranks(1)
@pytest.mark.parametrize("kernel", KERNELS[:2])
@pytest.mark.parametrize("name", DECISIONS)
def test_the_decision(rank, kernel, name):
    message, verdict = DECISIONS[name]
    keys = torch.tensor([[row // 4 % 2, 199 - row] for row in range(150)], device=rank.device)
    groups = vector(rank, [0.1, 0.9, 0.999, 1e-8, 0.01, 1, 0.2, 0, 0, 1, 0, -1])
    states = ([8, 0, 2], [8, 2, 1], [1.5, 0, 0], [3e38, 2, 1])
    for state, max_norm in zip(states, (torch.inf, 1, 100, 1), strict=True):
        rules, scale = vector(rank, [max_norm, 4, 2, 1, 2, 0.5, 3, 2]), vector(rank, state)
        evidence = Evidence(vector(rank, message), 2, rules, scale[0], scale, vector(rank, [7, 1]))
        results = []
        for kernels in (kernels_named(kernel, rank.device), step_kernels.StepKernels()):
            # Neighbouring rows differ in their group, their count, both or neither.
            steps = torch.arange(200.0, device=rank.device).div(3).floor().square()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, in the interpreter
                results.append(
                    (*kernels.decide(evidence, AdamSchedule(groups, keys, steps)), steps)
                )
        (outcome, coefficients, steps), expected = results
        assert tuple(outcome[Outcome.REFUSED : Outcome.ZEROS].tolist()) == verdict
        assert torch.equal(steps, expected[2])
        known = slice(None if verdict[1] else Outcome.FACTOR)
        torch.testing.assert_close(
            outcome[known], expected[0][known], rtol=0, atol=0, equal_nan=True
        )
        if verdict[1]:
            # The powers are computed in another way, in float64, and then rounded to fp32.
            torch.testing.assert_close(coefficients, expected[1], rtol=2**-23, atol=0)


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
    assert norm_of(step_kernels.triton(), [grad], one).tolist() == [4 * (numel - 2**31), 2**31]
    coefficients = torch.tensor([[1, 1, 1, 0, 1, 1, 1, 2.0]], device=rank.device)
    columns = columns_of([AdamRow(grad, weight, weight, average, square)])
    step_kernels.triton().adamw(columns, coefficients, one.double())
    assert not weight[: 2**31].any() and (weight[2**31 :] == -0.5).all()
