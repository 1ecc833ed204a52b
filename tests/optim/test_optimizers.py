"""What AdamW and MixedPrecisionOptimizer have in common, against torch's optimizers."""

import contextlib

import pytest
import torch
from support.oracle import WIDTH, Stack, batch, in_backward, loss_of, wrap
from support.ranks import on_ranks
from support.stepping import (
    BUILDERS,
    LR,
    Lockstep,
    assert_identical,
    both_optimizers,
    fused,
    loss_at,
    masters_of,
    sharded_or_not,
    snapshot,
    train,
)
from torch import nn

import gradbuf
from gradbuf.optim import DynamicLossScale

BF16 = torch.bfloat16


class Odd(Stack):
    """Three dtypes in a bucket, and every awkward shape and layout."""

    def __init__(self):
        super().__init__(3, BF16)
        self.layers[1].half()
        self.scalar = nn.Parameter(torch.tensor(0.5, dtype=BF16))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.gain = nn.Parameter(torch.randn(WIDTH))
        self.kernel = nn.Parameter(
            torch.randn(7, 5, 3, 3).to(BF16, memory_format=torch.channels_last)
        )
        self.strided = nn.Parameter(torch.randn(6, 10, dtype=BF16)[:, ::2])

    def _apply(self, fn, recurse=True):
        strided = fn(self.strided.data.repeat_interleave(2, 1))[:, ::2]
        super()._apply(fn, recurse)
        self.strided.data = strided
        return self

    def forward(self, x, route=None):
        rest = sum(
            p.float().sin().sum() for p in (self.scalar, self.empty, self.kernel, self.strided)
        )
        return super().forward(x * self.gain, route) + rest / 100 * x


@on_ranks(1, 3)
@both_optimizers
@sharded_or_not
@pytest.mark.parametrize("setup", ["plain", "late"])
def test_awkward_parameters_with_clipping_and_a_scale(rank, kind, shard, setup):
    options = {"shard": shard, "max_grad_norm": 0.05, "loss_scale": 128}
    wrapping = {"bucket_cap_mb": 0.003}
    pair = Lockstep(rank, Odd(), BUILDERS[kind], setup=setup, wrapping=wrapping, **options)
    for step in range(4):
        pair.step(loss_at(rank, step))
        assert pair.optimizer.grad_norm > 0.05
    pair.check()


@on_ranks(2)
@both_optimizers
@sharded_or_not
@pytest.mark.parametrize("unused_as_zero", [False, True])
def test_unused_parameters(rank, kind, shard, unused_as_zero):
    pair = Lockstep(
        rank, Stack(dtype=BF16), BUILDERS[kind], shard=shard, unused_as_zero=unused_as_zero
    )
    never = pair.model.layers[5].weight.clone()
    for step in range(5):
        pair.step(loss_at(rank, step, [0, 1 + (step + rank.index) % 4]))
    pair.check()
    state = pair.optimizer.full_state_dict()["state"]
    steps = [int(state[index]["step"]) if index in state else 0 for index in range(0, 12, 2)]
    assert steps == ([5] * 6 if unused_as_zero else [5, 3, 3, 2, 2, 0])
    assert unused_as_zero or torch.equal(pair.model.layers[5].weight, never)


@on_ranks(2)
@both_optimizers
@sharded_or_not
@pytest.mark.parametrize("way", ["load_state_dict", "through .data", "assigned .data"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_edited_weights_are_kept(rank, kind, shard, way, steps_before):
    pair = Lockstep(rank, Stack(2, BF16), BUILDERS[kind], shard=shard)
    for step in range(steps_before):
        pair.step(loss_at(rank, step))
    weight = pair.model.layers[1].weight
    edited = weight.detach().clone()
    edited[:3], edited[5] = 0.75, 0
    pair.masters[2][:3], pair.masters[2][5] = 0.75, 0
    if way == "load_state_dict":
        pair.model.load_state_dict({"module.layers.1.weight": edited}, strict=False)
    elif way == "through .data":
        weight.data.copy_(edited)
    else:
        weight.data = edited
    pair.copy_weights()
    pair.step(loss_at(rank, 9))
    # The masters of the other elements keep their extra bits, too.
    pair.check()


@on_ranks(2, 3)
@both_optimizers
@sharded_or_not
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_one_ranks_gradient_is_not_finite(rank, kind, shard, poison):
    pair = Lockstep(rank, Stack(dtype=BF16), BUILDERS[kind], shard=shard)
    pair.step(loss_at(rank, 0))
    before = snapshot(pair.model, pair.optimizer)

    def poisoned(model):
        return loss_at(rank, 1)(model) + model.module.layers[2].bias[0] * (
            poison if rank.index == 1 else 1
        )

    with pytest.warns(RuntimeWarning, match="skipped a step"):
        result = pair.step(poisoned)
        # On a GPU the warning would come with the next step.
        pair.optimizer._gradients.skips.report()
    assert result == (None if kind == "fused" else (False, None, None))
    assert pair.optimizer.step_skipped and pair.optimizer.skipped_steps == 1
    assert not pair.optimizer.grad_norm.isfinite()
    assert_identical(snapshot(pair.model, pair.optimizer), before)
    pair.step(loss_at(rank, 2))
    pair.check()


@on_ranks(2)
@both_optimizers
def test_an_infinity_that_one_rank_writes_after_the_sync(rank, kind):
    model = wrap(Stack().to(rank.device))
    optimizer = BUILDERS[kind](model.parameters(), loss_scale="dynamic")
    optimizer.scale_loss(loss_at(rank, 0)(model)).backward()
    if rank.index == 1:
        model.layers[0].bias.grad[0] = torch.inf
    optimizer.step()
    assert optimizer.step_skipped


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, slope):
        return (self.weight * slope).sum()


@on_ranks(2)
@both_optimizers
@sharded_or_not
@pytest.mark.parametrize("as_tensor", [False, True])
def test_token_normalisation_comes_before_clipping(rank, kind, shard, as_tensor):
    model = wrap(Gain().to(rank.device))
    optimizer = BUILDERS[kind](model.parameters(), shard=shard, max_grad_norm=1.5, loss_scale=8)
    slope, tokens = [(4, 1), (0, 3)][rank.index]
    optimizer.scale_loss(model(slope)).backward()
    optimizer.step(tokens=torch.tensor(tokens, device=rank.device) if as_tensor else tokens)
    assert optimizer.grad_norm == 1
    assert optimizer.full_state_dict()["state"][0]["exp_avg"] == torch.tensor(0.1)


@on_ranks(1)
@both_optimizers
def test_the_dynamic_scale_follows_megatrons_rule(rank, kind):
    model = wrap(Gain().to(rank.device))
    policy = DynamicLossScale(initial=8, minimum=2, growth_interval=3, hysteresis=2)
    optimizer = BUILDERS[kind](model.parameters(), loss_scale=policy)
    scales = []
    for event in "x.xxx......xx":
        optimizer.scale_loss(model(torch.inf if event == "x" else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scales.append(optimizer.scaler.get_scale())
        assert event == "x" or optimizer.grad_norm == 1
    assert scales == [8, 8, 4, 2, 2, 2, 2, 4, 4, 4, 8, 8, 4]
    assert optimizer.skipped_steps == 6


@on_ranks(1)
@both_optimizers
def test_a_run_of_skips_warns(rank, kind):
    model = wrap(Gain().to(rank.device))
    optimizer = BUILDERS[kind](model.parameters(), loss_scale="dynamic")
    with pytest.warns(RuntimeWarning) as caught:
        for _ in range(15):
            optimizer.scale_loss(model(torch.nan)).backward()
            optimizer.step()
            assert optimizer.step_skipped
    assert ["10 steps in a row" in str(warning.message) for warning in caught] == [True]


@on_ranks(3)
@both_optimizers
@sharded_or_not
def test_the_step_finishes_a_pending_reduction(rank, kind, shard):
    pair = Lockstep(rank, Stack(dtype=BF16), BUILDERS[kind], setup="late", shard=shard)
    for step in range(4):
        # By turns: no backward, one under no_sync(), one that syncs, and two that do.
        for number, sync in enumerate([[], [False], [True], [True, True]][(step + rank.index) % 4]):
            for model in (pair.model, pair.plain):
                with contextlib.nullcontext() if sync else model.no_sync():
                    loss_at(rank, 10 * step + number)(model).backward()
        pair.finish_step()
    with pair.model.no_sync():
        pair.step(loss_at(rank, 99))
    pair.check()


@on_ranks(2)
@both_optimizers
@sharded_or_not
def test_a_step_without_gradients_changes_nothing(rank, kind, shard):
    model = wrap(Stack(dtype=BF16).to(rank.device))
    optimizer = BUILDERS[kind](model.parameters(), shard=shard)
    train(rank, model, optimizer, [0])
    before = snapshot(model, optimizer)
    optimizer.step()
    assert optimizer.grad_norm == 0
    assert_identical(snapshot(model, optimizer), before)


def fail():
    raise MemoryError


@on_ranks(2)
@both_optimizers
@sharded_or_not
@pytest.mark.parametrize("then", ["steps", "zeroes and steps", "continues"])
def test_an_aborted_step(rank, kind, shard, then):
    pair = Lockstep(rank, Stack(), BUILDERS[kind], shard=shard, unused_as_zero=True)
    model, optimizer = pair.model, pair.optimizer
    pair.step(loss_at(rank, 0))
    with pytest.warns(RuntimeWarning, match="aborted"):
        try:
            x = model(batch(rank), [0])
            loss_of(model(in_backward(x, fail) if rank.index else x, range(1, 6))).backward()
        except MemoryError:
            model.abort_step()
    if rank.index and then == "zeroes and steps":
        model.zero_grad()
    if not rank.index or then != "continues":
        optimizer.step()
        assert optimizer.step_skipped and optimizer.skipped_steps == 0
    for step in (1, 2):
        pair.step(loss_at(rank, step))
    pair.check()


@on_ranks(2)
@both_optimizers
def test_join_leaves_all_ranks_with_one_state(rank, kind):
    model = wrap(Stack(dtype=BF16).to(rank.device))
    policy = DynamicLossScale(initial=4, growth_interval=2)
    optimizer = BUILDERS[kind](model.parameters(), loss_scale=policy, max_grad_norm=0.01)
    for batches in ([0, 5], [3, 1]):
        with model.join():
            train(rank, model, optimizer, range(batches[rank.index]))
    train(rank, model, optimizer, range(2))
    assert optimizer.scaler.get_scale() == 4 * 2**5
    assert all(state["step"] == 10 for state in optimizer.state.values())
    rank.assert_same_everywhere(masters_of(optimizer))


@on_ranks(2)
@both_optimizers
@sharded_or_not
def test_groups_schedulers_closures_and_unfreezing(rank, kind, shard):
    module = Stack(4, BF16)
    module.layers[3].requires_grad_(False)

    def groups(params):
        params = list(params)
        return [
            {"params": params[:2], "weight_decay": 0.3},
            {"params": params[2:4], "betas": (0.5, 0.9)},
        ]

    def reference(masters):
        return torch.optim.AdamW(groups(masters), lr=LR)

    pair = Lockstep(
        rank, module, lambda p, **o: BUILDERS[kind](groups(p), **o), reference, shard=shard
    )
    pair.optimizer.add_param_group({"params": module.layers[2:].parameters(), "maximize": True})
    pair.reference.add_param_group({"params": pair.masters[4:], "maximize": True})
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(optimizer, LR, total_steps=8)
        for optimizer in (pair.optimizer, pair.reference)
    ]
    for step in range(5):
        if step == 2:
            pair.model.requires_grad_(True), pair.plain.requires_grad_(True)

        def closure(step=step):
            for model in (pair.model, pair.plain):
                loss_at(rank, step)(model).backward()
            return "the loss"

        with torch.no_grad():
            result = pair.finish_step(closure=closure)
        assert kind == "mixed" or result == "the loss"
        for scheduler in schedulers:
            scheduler.step()
    pair.check()


@on_ranks(2)
@both_optimizers
@sharded_or_not
def test_an_optimizer_that_is_built_before_the_wrapper(rank, kind, shard):
    early, late = Stack(dtype=BF16).to(rank.device), Stack(dtype=BF16).to(rank.device)
    late.load_state_dict(early.state_dict())
    optimizers = [BUILDERS[kind](early.parameters(), shard=shard)]
    models = [wrap(early), wrap(late)]
    optimizers.append(BUILDERS[kind](late.parameters(), shard=shard))
    for model, optimizer in zip(models, optimizers, strict=True):
        train(rank, model, optimizer, range(3))
    assert_identical(*map(snapshot, models, optimizers))


@on_ranks(2)
@both_optimizers
@sharded_or_not
def test_several_models_and_optimizers_in_one_process(rank, kind, shard):
    actor, critic = (Lockstep(rank, Stack(3, BF16), BUILDERS[kind], shard=shard) for _ in range(2))
    for step in range(3):
        for first, second in ((actor.model, critic.model), (actor.plain, critic.plain)):
            loss_of(second(first(batch(rank, step)))).backward()
        actor.finish_step(), critic.finish_step()
        critic.step(loss_at(rank, step))
    actor.check(), critic.check()


@on_ranks(2)
@both_optimizers
def test_misuse_is_refused_by_name(rank, kind):
    build = BUILDERS[kind]
    model = wrap(Stack().to(rank.device))
    for options, message in [
        ({"max_grad_norm": 0}, "max_grad_norm"),
        ({"loss_scale": "auto"}, "loss_scale"),
        ({"loss_scale": -1}, "loss_scale"),
        ({"overlap_gather": True}, "needs shard=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(model.parameters(), **options)
    with pytest.raises(RuntimeError, match="rank 0 has shard=False, but rank 1 has shard=True"):
        build(model.parameters(), shard=rank.index == 1)
    with pytest.raises(RuntimeError, match=r"shape \(3,\), has no main_grad"):
        build([*model.parameters(), nn.Parameter(torch.zeros(3))]).step()
    with pytest.raises(ValueError, match="tokens"):
        build(model.parameters()).step(tokens=-1)
    with pytest.raises(ValueError, match=r"'layers.0.bias' twice"), pytest.warns(UserWarning):
        build([model.layers[0].bias] * 2)
    scaled = build(model.parameters(), loss_scale=4)
    loss_at(rank, 0)(model).backward()
    with pytest.raises(RuntimeError, match="never scaled"):
        scaled.scaler.get_scale(), scaled.step()
    model.layers[1].weight.data = model.layers[0].weight.data
    with pytest.raises(ValueError, match="two tensors over the same memory"):
        build(model.parameters())


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"betas": (0.9, 1)}, {"eps": float("nan")}, {"amsgrad": True}], ids=str
)
def test_bad_settings_of_adamw(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gradbuf.optim.AdamW(Gain().parameters(), **options)


@on_ranks(1)
def test_a_learning_rate_that_is_a_tensor(rank):
    pair = Lockstep(rank, Stack(), fused)
    pair.optimizer.param_groups[0]["lr"] = torch.tensor(LR, device=rank.device)
    pair.step(loss_at(rank, 0))
    pair.check()


@on_ranks(2)
@both_optimizers
def test_a_graph_that_saved_the_old_weights_raises(rank, kind):
    model = wrap(Stack(dtype=BF16).to(rank.device))
    optimizer = BUILDERS[kind](model.parameters())
    stale = model.layers[0].weight.square().sum()
    train(rank, model, optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(stale, model.layers[0].weight)


@on_ranks(2)
@both_optimizers
def test_join_with_an_early_optimizer_an_idle_rank_and_a_scheduler(rank, kind):
    module = Stack(2).to(rank.device)
    optimizer = BUILDERS[kind](module.parameters())
    model = wrap(module)
    behind = pytest.warns(RuntimeWarning, match="scheduler is still behind")
    with contextlib.nullcontext() if rank.index else behind, model.join():
        for step in range(2 * rank.index):
            train(rank, model, optimizer, [step])
            optimizer.param_groups[0]["lr"] /= 2
    train(rank, model, optimizer, [2])
    rank.assert_same_everywhere(masters_of(optimizer))


@on_ranks(1)
@both_optimizers
def test_two_optimizers_must_agree_on_a_losss_scale(rank, kind):
    model = wrap(Stack(2).to(rank.device))
    first, same, other = (
        BUILDERS[kind](model.layers[layer].parameters(), loss_scale=scale)
        for layer, scale in ((0, 8), (1, 8), (1, None))
    )
    first.scale_loss(loss_at(rank, 0)(model)).backward()
    first.step(), same.step()
    with pytest.raises(RuntimeError, match="scaled by another optimizer"):
        other.step()
    train(rank, model, other, [1])
    BUILDERS[kind](model.parameters(), loss_scale="dynamic").step()
    assert other.grad_norm > 0


@on_ranks(2)
def test_a_new_optimizer_does_not_answer_for_the_wrappers_past(rank):
    model = wrap(Stack(2).to(rank.device))
    with pytest.warns(RuntimeWarning, match="aborted"):
        model.abort_step() if rank.index else loss_at(rank, 0)(model).backward()
    optimizer = fused(model.parameters(), loss_scale=4)
    if rank.index:
        optimizer.scale_loss(loss_at(rank, 1)(model)).backward()
    optimizer.step()
    assert not optimizer.step_skipped
