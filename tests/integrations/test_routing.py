"""Clipping and loss scaling that a host or a GradScaler-style loop asks for, and `reducer`."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from support.oracle import ONE_LAYER_MB, Stack, Twins, batch, loss_of, wrap
from support.ranks import on_ranks
from support.stepping import both_optimizers, fused, loss_at, mixed, sharded_or_not
from torch import nn

import gradbuf
from gradbuf.integrations import _routing

SCALE = 1024.0


def sgd(params):
    """Unlike Adam's, its update shows a gradient of the wrong size."""
    return torch.optim.SGD(params, lr=1.0)


def host_scaler(rank):
    return _routing.FrameworkScaler.replacing(torch_scaler(rank))


def torch_scaler(rank):
    return torch.amp.GradScaler(rank.device.type, init_scale=SCALE, growth_interval=2)


class Pair:
    """A wrapped model with `parts` optimizers, and a plain one with torch's and mean gradients."""

    def __init__(self, rank, shard, parts=1, stock=False, **options):
        self.rank = rank
        module = Stack(4).to(rank.device)
        self.plain = copy.deepcopy(module)
        self.model = wrap(module, bucket_cap_mb=2 * ONE_LAYER_MB)
        self.params, self.twins = list(module.parameters()), list(self.plain.parameters())
        self.ours = [
            mixed(self.params[i::parts], sgd, shard=shard, **options) for i in range(parts)
        ]
        self.theirs = [sgd(self.twins[i::parts]) for i in range(parts)]
        if stock:
            self.other = gradbuf.DistributedDataParallel(Stack(1).to(rank.device))
            self.plain_other = copy.deepcopy(self.other.module)
            self.params += self.other.parameters()
            self.twins += self.plain_other.parameters()
            self.ours.append(sgd(self.other.parameters()))
            self.theirs.append(sgd(self.plain_other.parameters()))
        self.stock = stock

    def backward(self, step, ours=None, theirs=None, spoil=None, idle=None):
        """`spoil`: the parameter whose gradient overflows on the last rank.

        `idle`: whether this rank has no loss, in a step where some rank may have none.
        """
        sides = [(self.model, self.params, ours), (self.plain, self.twins, theirs)]
        for model, params, scaler in sides:
            if idle and model is self.model:
                model.finish_grad_sync()
                continue
            # Layer 3 is never used.
            output = model(batch(self.rank, step), [0, 1, 2])
            if self.stock:
                output = (self.other if model is self.model else self.plain_other)(output)
            loss = loss_of(output) * (not idle)
            if spoil is not None and self.rank.index == self.rank.world - 1:
                loss = loss + params[spoil].flatten()[-1] * math.inf
            (scaler.scale(loss) if scaler else loss).backward()
            if idle is False and model is self.model:
                model.finish_grad_sync()
        grads = [twin.grad for twin in self.twins if twin.grad is not None]
        means = nn.utils.parameters_to_vector(grads) / self.rank.world
        dist.all_reduce(means)
        nn.utils.vector_to_parameters(means, grads)

    def step(self, ours=None, theirs=None):
        for optimizers, scaler in ((self.ours, ours), (self.theirs, theirs)):
            for optimizer in optimizers:
                scaler.step(optimizer) if scaler else optimizer.step()
            if scaler:
                scaler.update()
        self.zero()
        self.check()

    def zero(self):
        for optimizer in self.ours + self.theirs:
            optimizer.zero_grad()

    def check(self):
        # Weights below 1 after a few updates, each rounded differently on the two sides.
        torch.testing.assert_close(self.params, self.twins, rtol=0, atol=5e-7)
        self.rank.assert_same_everywhere([nn.utils.parameters_to_vector(self.params)])

    def clip(self, limit, norm_type=2.0, some=slice(None), **options):
        norm = _routing.clip_by_norm(self.ours, self.params[some], limit, norm_type, **options)
        expected = nn.utils.clip_grad_norm_(self.twins[some], limit, norm_type)
        if norm is not None and expected.isfinite():
            torch.testing.assert_close(norm, expected)
        return expected

    def clip_values(self, limit, some=slice(None)):
        _routing.clip_by_value(self.ours, self.params[some], limit)
        nn.utils.clip_grad_value_(self.twins[some], limit)

    def abort(self):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "gradbuf: rank 0 of the group aborted")
            self.model.abort_step() if self.rank.index == 0 else self.model.finish_grad_sync()
        assert self.model.step_aborted
        self.plain.zero_grad()


@sharded_or_not
@pytest.mark.parametrize(("parts", "loss_scale"), [(1, None), (1, SCALE), (2, SCALE)])
@on_ranks(1, 2)
def test_clipping_by_any_norm_or_value_is_torchs(rank, shard, parts, loss_scale):
    pair = Pair(rank, shard, parts, loss_scale=loss_scale)
    scaler = pair.ours[0].scaler
    # One bias alone lies wholly in one rank's share.
    for step, some in enumerate([slice(None), slice(0, 3), slice(1, 2)]):
        for norm_type in (2.0, 1, 3.5, math.inf):
            pair.backward(step, scaler)
            assert pair.clip(1e-3, norm_type, some) > 1e-3
            pair.step()
        pair.backward(step, scaler)
        pair.clip_values(1e-3, some)
        pair.step()
    pair.backward(0, scaler)
    assert pair.clip(100.0) < 100
    pair.step()


@sharded_or_not
@pytest.mark.parametrize("return_norm", [False, True])
@on_ranks(2)
def test_clips_of_one_step_apply_in_their_order(rank, shard, return_norm):
    pair = Pair(rank, shard)
    later = [
        lambda: pair.clip(math.inf),
        lambda: pair.clip(0.05, return_norm=return_norm),
        lambda: pair.clip(0.002, 1, slice(0, 4)),
        lambda: pair.clip_values(0.002),
        lambda: None,
    ]
    for step, second in enumerate(later):
        pair.backward(step)
        assert pair.clip(0.02, return_norm=return_norm) > 0.05
        second()
        pair.step()


@sharded_or_not
@on_ranks(2)
def test_a_backward_after_clipping_adds_to_the_clipped_gradients(rank, shard):
    pair = Pair(rank, shard)
    pair.backward(0)
    pair.clip(0.02)
    pair.backward(1)
    pair.step()


@on_ranks(2)
def test_clipping_that_was_left_to_the_step_refuses_further_gradients(rank):
    pair = Pair(rank, shard=True)
    pair.backward(0)
    pair.clip(0.02, return_norm=False)
    pair.backward(1)
    with pytest.raises(RuntimeError, match="a backward came after clipping"):
        pair.ours[0].step()
    with pytest.raises(RuntimeError, match="a backward came after clipping"):
        pair.clip(0.02, return_norm=False)
    pair.zero()
    pair.backward(2)
    with pytest.raises(ValueError, match="norm_type above 0"):
        pair.clip(1.0, 0)
    pair.step()


@on_ranks(2)
def test_parameters_of_stock_optimizers_are_clipped_by_torch(rank):
    pair = Pair(rank, shard=True, stock=True)
    pair.backward(0)
    pair.clip(1e-3, some=slice(-2, None))
    pair.clip_values(1e-4, some=slice(-1, None))
    pair.step()


@sharded_or_not
@pytest.mark.parametrize("clip", ["none", "norm", "in step", "value"])
@on_ranks(2)
def test_host_scaler_follows_torchs_through_overflows(rank, shard, clip):
    for parts, stock in [(1, False), (2, True)]:
        pair = Pair(rank, shard, parts, stock)
        ours, theirs = host_scaler(rank), torch_scaler(rank)
        # After a joint norm has overflowed, torch steps the other optimizers on what is left.
        groups = [slice(i, 8, parts) for i in range(parts)] + [slice(8, None)] * stock
        scales = set()
        for step, spoil in enumerate([None, 0, None, None, 1, -1 if stock else 2, None]):
            pair.backward(step, ours, theirs, spoil)
            for mine, torchs in zip(pair.ours, pair.theirs, strict=True):
                if clip != "none":
                    ours.unscale_(mine)
                    theirs.unscale_(torchs)
            for some in groups:
                if clip == "value":
                    pair.clip_values(1e-3, some)
                elif clip in ("norm", "in step"):
                    pair.clip(0.01, some=some, return_norm=clip == "norm")
            pair.step(ours, theirs)
            assert ours.state_dict() == theirs.state_dict()
            scales.add(ours.get_scale())
        assert len(scales) == 3


@sharded_or_not
@on_ranks(2)
def test_one_norm_spans_our_optimizers_and_a_stock_one(rank, shard):
    pair = Pair(rank, shard, parts=2, stock=True)
    ours, theirs = host_scaler(rank), torch_scaler(rank)
    pair.backward(0, ours, theirs)
    for mine, torchs in zip(pair.ours, pair.theirs, strict=True):
        ours.unscale_(mine)
        theirs.unscale_(torchs)
    assert pair.clip(0.01) > 0.01
    pair.step(ours, theirs)


@sharded_or_not
@on_ranks(2)
def test_host_scaler_on_a_rank_that_has_had_no_loss(rank, shard):
    pair = Pair(rank, shard)
    ours, theirs = host_scaler(rank), torch_scaler(rank)
    for step in range(3):
        pair.backward(step, ours, theirs, idle=step == 0 and rank.index == 1)
        pair.step(ours, theirs)
        assert ours.get_scale() == theirs.get_scale()


@sharded_or_not
@on_ranks(2)
def test_a_step_that_is_left_out_after_unscaling(rank, shard):
    pair = Pair(rank, shard)
    ours, theirs = host_scaler(rank), torch_scaler(rank)

    def unscaled_backward(step, spoil=None):
        pair.backward(step, ours, theirs, spoil)
        ours.unscale_(pair.ours[0])
        theirs.unscale_(pair.theirs[0])

    unscaled_backward(0, spoil=0)
    ours.update()
    theirs.update()
    assert ours.get_scale() == theirs.get_scale() == SCALE / 2
    pair.zero()

    # With no update() either, which torch's scaler refuses.
    pair.backward(1, ours, theirs)
    ours.unscale_(pair.ours[0])
    pair.zero()
    unscaled_backward(2)
    pair.clip(0.02)
    pair.step(ours, theirs)

    unscaled_backward(3)
    pair.zero()
    with pytest.raises(RuntimeError, match=r"update\(\) before zero_grad"):
        ours.update()


@sharded_or_not
@on_ranks(2)
def test_an_update_between_two_optimizers_steps_keeps_the_seconds_scale(rank, shard):
    """Accelerate unscales for all optimizers at once, and updates after each one's step."""
    pair, ours = Pair(rank, shard, parts=2), host_scaler(rank)
    for step in range(2):
        pair.backward(step, ours)
        for optimizer in pair.ours:
            ours.unscale_(optimizer)
        for mine, torchs in zip(pair.ours, pair.theirs, strict=True):
            ours.step(mine)
            ours.update(ours.get_scale() * 2)
            torchs.step()
        pair.zero()
        pair.check()


@sharded_or_not
@pytest.mark.parametrize("whose", ["host", "own"])
@pytest.mark.parametrize("steps_anyway", [False, True])
@on_ranks(2)
def test_an_abort_drops_what_was_asked_of_its_gradients(rank, shard, whose, steps_anyway):
    pair = Pair(rank, shard, loss_scale=SCALE if whose == "own" else None)
    optimizer = pair.ours[0]
    scaler = optimizer.scaler if whose == "own" else host_scaler(rank)

    def unscale_and_clip():
        scaler.unscale_(optimizer)
        _routing.clip_by_norm(pair.ours, pair.params, 1e-4, return_norm=False)

    for step, order in enumerate([(unscale_and_clip, pair.abort), (pair.abort, unscale_and_clip)]):
        pair.backward(step, scaler)
        for action in order:
            action()
        if steps_anyway:
            scaler.step(optimizer)
            scaler.update()
            assert optimizer.step_skipped
        pair.check()
        pair.backward(step + 2, scaler)
        pair.step(scaler)


@sharded_or_not
@on_ranks(2)
def test_misuse_of_a_host_scaler_raises(rank, shard):
    pair, scaler = Pair(rank, shard), host_scaler(rank)
    optimizer = pair.ours[0]
    pair.backward(0)
    with pytest.raises(AssertionError, match="_scale is None"):
        scaler.step(optimizer)
    pair.zero()
    pair.backward(0, scaler)
    with pytest.raises(RuntimeError, match="closure"):
        scaler.step(optimizer, lambda: None)
    scaler.unscale_(optimizer)
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match=r"came after step\(\)"):
            call(optimizer)
    pair.theirs[0].step()
    pair.check()

    both = Pair(rank, shard, loss_scale=SCALE)
    with pytest.raises(ValueError, match="loss_scale too"):
        scaler.step(both.ours[0])
    with pytest.raises(ValueError, match="several optimizers"):
        _routing.scale_loss(both.ours + pair.ours, torch.ones(()))
    assert _routing.scale_loss(both.ours, torch.ones((), device=rank.device)) == SCALE
    assert _routing.scale_loss(pair.ours + pair.theirs, torch.ones(())) == 1


def test_only_torchs_own_scaler_is_replaced():
    class Other(torch.amp.GradScaler):
        def step(self, optimizer):
            return optimizer.step()

    with pytest.raises(ValueError, match="Other is not supported"):
        _routing.FrameworkScaler.replacing(Other("cpu"))
    routed = _routing.FrameworkScaler.replacing(torch.amp.GradScaler("cpu", init_scale=8.0))
    assert routed.get_scale() == 8
    assert _routing.FrameworkScaler.replacing(routed) is routed


@sharded_or_not
@pytest.mark.parametrize("loss_scale", [None, SCALE, "dynamic"])
@on_ranks(2)
def test_the_optimizers_scaler_serves_a_gradscaler_loop(rank, shard, loss_scale):
    pair = Pair(rank, shard, loss_scale=loss_scale)
    scaler = pair.ours[0].scaler
    assert scaler.is_enabled() == (loss_scale is not None)
    for step in range(4):
        pair.backward(step, scaler)
        for _ in range(step):
            scaler.unscale_(pair.ours[0])
        if step and not shard:
            torch.testing.assert_close(pair.params[0].grad, pair.twins[0].grad)
            for params in (pair.params, pair.twins):
                nn.utils.clip_grad_norm_(params, 0.02)
        pair.step(scaler)


@both_optimizers
@sharded_or_not
@on_ranks(2)
def test_an_overflow_outlasts_unscaling_and_clipping(rank, kind, shard):
    model = wrap(Stack(2, torch.float16).to(rank.device))
    policy = gradbuf.optim.DynamicLossScale(initial=2.0**30, hysteresis=1)
    build = fused if kind == "fused" else mixed
    optimizer = build(model.parameters(), shard=shard, loss_scale=policy)
    before = copy.deepcopy(model.state_dict())
    for step, clip in enumerate([_routing.clip_by_norm, _routing.clip_by_value]):
        optimizer.scaler.scale(loss_at(rank, step)(model)).backward()
        optimizer.scaler.unscale_(optimizer)
        clip([optimizer], model.parameters(), 1.0)
        optimizer.scaler.step(optimizer)
        optimizer.scaler.update()
        optimizer.zero_grad()
    assert (optimizer.skipped_steps, optimizer.scaler.get_scale()) == (2, 2.0**28)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@sharded_or_not
@on_ranks(2)
def test_misuse_of_the_optimizers_scaler_raises(rank, shard):
    pair = Pair(rank, shard, parts=2, loss_scale=SCALE)
    first, second = pair.ours
    for call in (first.scaler.unscale_, first.scaler.step):
        for other in (second, pair.theirs[0]):
            with pytest.raises(ValueError, match="belongs to another optimizer"):
                call(other)
    pair.backward(0, first.scaler)
    first.scaler.unscale_(first)
    pair.backward(1, first.scaler)
    for call in (first.scaler.unscale_, first.scaler.step):
        with pytest.raises(RuntimeError, match="may have two scales"):
            call(first)
    pair.check()
    pair.zero()
    pair.backward(2, first.scaler)
    pair.step()


@on_ranks(2)
def test_prepare_for_backward_syncs_one_backward(rank):
    twins = Twins(rank, Stack(2))

    def program(model):
        with model.no_sync():
            losses = [loss_of(model(batch(rank, seed))) for seed in range(3)]
        for index, loss in enumerate(losses):
            if model is twins.wrapped and index != 1:
                model.reducer.prepare_for_backward([])
            loss.backward()

    twins.run(program)
    twins.check()
    assert twins.wrapped.report().syncs == 2
    assert twins.wrapped.reducer._rebuild_buckets() is False

    # A forward ends a request that no backward has used.
    twins.wrapped.reducer.prepare_for_backward([])
    with twins.wrapped.no_sync():
        loss_of(twins.wrapped(batch(rank))).backward()
    assert twins.wrapped.report().syncs == 2
    twins.wrapped.finish_grad_sync()
