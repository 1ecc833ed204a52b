"""main_grad, .grad, and what users do to them between backward passes."""

import copy

import pytest
import torch
from support.oracle import (
    SETUPS,
    ZEROING_STYLES,
    Stack,
    Twins,
    assert_no_gradients,
    batch,
    loss_of,
    wrap,
)
from support.ranks import on_ranks
from torch import nn

FORMS = [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)]
all_forms = pytest.mark.parametrize(("dtype", "fp32_grads"), FORMS, ids=["fp32", "cast", "alias"])


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        self.tied = nn.Linear(7, 7, bias=False, dtype=torch.bfloat16)
        self.tied_again = nn.Linear(7, 7, bias=False, dtype=torch.bfloat16)
        self.tied_again.weight = self.tied.weight
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.scalar = nn.Parameter(torch.tensor(0.5, dtype=torch.float16))
        self.odd = nn.Parameter(torch.randn(4099, dtype=torch.float16))
        self.transposed = nn.Parameter(torch.randn(3, 5).t())
        self.strided = nn.Parameter(torch.randn(4, 6)[:, ::2])
        self.counter = nn.Parameter(torch.arange(3), requires_grad=False)

    def forward(self, x):
        loss = self.conv(x).square().mean() + self.empty.sum()
        loss = loss + self.tied_again(self.tied(x.flatten()[:7].bfloat16())).float().square().sum()
        for param in (self.scalar, self.odd, self.transposed, self.strided):
            loss = loss + (param.float() * x[0, 0, 0, 0]).sin().sum()
        return loss


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("fp32_grads", [False, True])
def test_awkward_parameters_of_mixed_dtypes(rank, setup, fp32_grads):
    twins = Twins(rank, Zoo(), setup, fp32_grads=fp32_grads)
    twins.train(lambda model, step: model(rank.randn(2, 3, 4, 4, seed=step)).backward())


@on_ranks(2)
def test_main_grads_are_aligned_views_of_one_buffer(rank):
    module = Zoo().to(rank.device)
    model = wrap(module)
    trainable = [param for param in model.parameters() if param.requires_grad]
    assert len({param.main_grad.untyped_storage().data_ptr() for param in trainable}) == 1
    for param in trainable:
        assert param.main_grad.dtype == torch.float32
        assert param.main_grad.shape == param.shape
        assert param.main_grad.storage_offset() % 64 == 0
        assert not param.main_grad.any()
    assert module.conv.weight.main_grad.is_contiguous(memory_format=torch.channels_last)
    assert module.transposed.main_grad.stride() == module.transposed.stride()
    assert not hasattr(module.counter, "main_grad")


@pytest.mark.cpu_only
@pytest.mark.heavy
@on_ranks(1)
def test_a_slot_beyond_2_to_the_31_elements(rank):
    # The large parameter has one element of storage and is never touched.
    module = nn.ParameterList([torch.ones(5), torch.zeros(1).expand(2**31 + 64)])
    model = wrap(module)
    with model.no_sync():
        (module[0] * 3).sum().backward()
    assert module[0].main_grad.storage_offset() > 2**31
    assert module[0].main_grad.tolist() == [3] * 5


@on_ranks(2)
@all_forms
@pytest.mark.parametrize("zeroing", ZEROING_STYLES)
def test_every_way_of_zeroing_removes_nan(rank, dtype, fp32_grads, zeroing):
    twins = Twins(rank, Stack(dtype=dtype), fp32_grads=fp32_grads)
    twins.run(lambda model: (loss_of(model(batch(rank))) * torch.nan).backward())
    assert all(param.main_grad.isnan().all() for param in twins.wrapped.parameters())
    twins.zero(zeroing)
    twins.train(lambda model, step: loss_of(model(batch(rank), [step, 5])).backward(), 2, zeroing)


@on_ranks(2)
@all_forms
def test_zero_grad_between_forward_and_backward(rank, dtype, fp32_grads):
    twins = Twins(rank, Stack(dtype=dtype), fp32_grads=fp32_grads)
    for step in range(3):
        losses = [loss_of(model(batch(rank, step))) for model in (twins.wrapped, twins.plain)]
        twins.zero()
        for loss in losses:
            loss.backward()
        twins.check()


@on_ranks(2)
def test_zero_grad_buffer_really_zeroes(rank):
    model = wrap(Stack().to(rank.device))
    loss_of(model(batch(rank))).backward()
    model.zero_grad_buffer()
    assert_no_gradients(model)


class Line(nn.Module):
    """Its gradient is its input."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, dtype=dtype))

    def forward(self, slope):
        return (self.weight * slope).sum()


EDITS = {
    "in place": lambda param: param.grad.mul_(2),
    "through data": lambda param: param.grad.data.mul_(2),
    "new data": lambda param: setattr(param.grad, "data", param.grad * 2),
    "replaced": lambda param: setattr(param, "grad", param.grad * 2),
    "main_grad": lambda param: param.main_grad.mul_(2),
}


@on_ranks(2)
@all_forms
@pytest.mark.parametrize("edit", EDITS)
def test_edits_between_microbatches_are_kept(rank, dtype, fp32_grads, edit):
    model = wrap(Line(dtype).to(rank.device), fp32_grads=fp32_grads)
    with model.no_sync():
        model(1 + 2 * rank.index).backward()
    assert model.weight.grad.tolist() == [1 + 2 * rank.index] * 4
    EDITS[edit](model.weight)
    model(8).backward()
    assert model.weight.main_grad.tolist() == model.weight.grad.tolist() == [2 * 2 + 8] * 4


@on_ranks(2)
@pytest.mark.parametrize("setup", [*SETUPS, "reference"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("zeroing", ["through .data", "by a product"])
def test_an_fp16_mean_too_small_for_its_cast_lasts_until_zeroed(rank, setup, sign, zeroing):
    model = wrap(Line(torch.float16).to(rank.device), setup)
    model(sign * 2**-24 * rank.index).backward()
    model(0).backward()
    model.finish_grad_sync()
    assert model.weight.main_grad[0] == sign * 2**-25 and model.weight.grad[0] == 0
    model.weight.grad.data.zero_() if zeroing == "through .data" else model.weight.grad.mul_(0)
    model(0).backward()
    assert not model.weight.main_grad.any()


@on_ranks(2)
@all_forms
@pytest.mark.parametrize("zeroing", ["zero_grad", "zero_grad_buffer"])
@pytest.mark.parametrize("keep", ["contiguous", "detach", "t"])
def test_a_gradient_that_the_user_keeps_survives(rank, dtype, fp32_grads, zeroing, keep):
    model = wrap(Line(dtype).to(rank.device), fp32_grads=fp32_grads)
    model(3).backward()
    kept = getattr(model.weight.grad, keep)()
    getattr(model, zeroing)()
    model(5).backward()
    assert kept.tolist() == [3] * 4 and model.weight.grad.tolist() == [5] * 4


@on_ranks(2)
def test_gradients_swapped_between_parameters(rank):
    module = nn.ModuleList([Line(), Line()]).to(rank.device)
    model = wrap(module)
    first, second = module[0].weight, module[1].weight
    (module[0](1) + module[1](2)).backward()
    first.grad, second.grad = second.grad, first.grad
    (module[0](10) + module[1](20)).backward()
    assert [first.grad[0], second.grad[0], model.report().syncs] == [12, 21, 2]


@on_ranks(2)
def test_a_gradient_from_before_wrapping_counts(rank):
    module = Line().to(rank.device)
    module(2 * rank.index).backward()
    model = wrap(module)
    model(1).backward()
    assert module.weight.main_grad.tolist() == [2] * 4


@on_ranks(2)
def test_the_cast_never_overwrites_a_tensor_of_the_users(rank):
    model = wrap(Line(torch.bfloat16).to(rank.device))
    upstream = torch.full((2, 2), 2.0 * rank.index, dtype=torch.bfloat16, device=rank.device)
    model.weight.view(2, 2).backward(upstream)
    assert model.weight.grad.tolist() == [1] * 4
    assert (upstream == 2 * rank.index).all()


@on_ranks(2)
def test_fp32_gradients_are_the_buffer_itself(rank):
    for dtype, fp32_grads in [(torch.float32, False), (torch.bfloat16, True)]:
        model = wrap(Line(dtype).to(rank.device), fp32_grads=fp32_grads)
        model(1).backward()
        assert model.weight.grad.data_ptr() == model.weight.main_grad.data_ptr()
        assert model.weight.grad is not model.weight.main_grad
        assert model.report().cast_bytes == 0


@on_ranks(2)
@pytest.mark.parametrize("conversion", ["bfloat16", "channels_last"])
def test_converting_the_model_after_wrapping(rank, conversion):
    twins = Twins(rank, nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 2, 2)))
    target = (
        {"dtype": torch.bfloat16}
        if conversion == "bfloat16"
        else {"memory_format": torch.channels_last}
    )

    def program(model, step):
        if step == 1:
            model.to(**target)
        dtype = next(model.parameters()).dtype
        loss_of(model(rank.randn(2, 3, 4, 4, seed=step, dtype=dtype))).backward()

    twins.train(program, zeroing="in place")
    assert all(p.main_grad.stride() == p.stride() for p in twins.wrapped.parameters())


@on_ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_converting_the_model_and_never_calling_the_wrapper(rank, reentrant):
    def program(model, step):
        model.module.to(torch.bfloat16 if step % 2 else torch.float32)
        loss_of(model.module(batch(rank, step), reentrant=reentrant)).backward()

    assert Twins(rank, Stack()).train(program)[-1].syncs == 4


OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adamw": lambda params: torch.optim.AdamW(params, lr=0.01, foreach=True),
    "fused adamw": lambda params: torch.optim.AdamW(params, lr=0.01, fused=True),
}


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_stock_optimizers_and_clipping_match_torch_ddp(rank, dtype, set_to_none, optimizer):
    module = Stack(dtype=dtype).to(rank.device)
    theirs = nn.parallel.DistributedDataParallel(copy.deepcopy(module), find_unused_parameters=True)
    ours = wrap(module)
    for model in (theirs, ours):
        stepper = OPTIMIZERS[optimizer](model.parameters())
        for step in range(5):
            loss_of(model(batch(rank, step), [0, 1 + step % 2, 4])).backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
            stepper.step()
            stepper.zero_grad(set_to_none)
    # Halving is exact, so on two ranks both round the same sum once.
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert torch.equal(mine, other)


@on_ranks(2)
def test_grad_scaler_under_autocast_skips_on_every_rank(rank):
    module = Stack().to(rank.device)
    theirs = nn.parallel.DistributedDataParallel(copy.deepcopy(module))
    ours = wrap(module)
    for model in (theirs, ours):
        stepper = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(rank.device.type, init_scale=256)
        for step in range(4):
            with torch.autocast(rank.device.type, torch.float16):
                loss = loss_of(model(batch(rank, step)))
            scaler.scale(loss * (torch.inf if (step, rank.index) == (1, 1) else 1)).backward()
            scaler.unscale_(stepper)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(stepper)
            scaler.update()
            stepper.zero_grad()
        assert scaler.get_scale() == 128
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert torch.equal(mine, other)
