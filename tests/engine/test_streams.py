"""Each stream wait, stream guard and record_stream of gradbuf's has a program here that needs it.

The host does not wait for the device until a program is over, since that would order everything.
"""

import contextlib
import copy
import functools
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.fused import FusedStack
from support.main_grad_only import MainGradTwins
from support.nodes import placed
from support.oracle import (
    WIDTH,
    Stack,
    Twins,
    batch,
    in_backward,
    loss_of,
    owned,
    reduced,
    stored,
    wrap,
)
from support.ranks import Rank, on_ranks
from support.stepping import assert_identical, fused, mixed, sharded_or_not
from support.streams import (
    allocate_on_every_stream,
    give_hooks_streams,
    hold_up,
    new_streams,
    no_host_waits,
)
from torch import nn

from gradbuf import _C
from gradbuf._comm import communicators
from gradbuf.optim import DynamicLossScale

pytestmark = pytest.mark.accelerator

BF16 = torch.bfloat16
WEIGHTS = [f"layers.{index}.weight" for index in range(6)]


def check_afterwards(rank, twins, program):
    """The wrapped model goes first, and its gradients are read at once on the current stream."""
    program(twins.wrapped)
    allocate_on_every_stream(rank)
    for param in twins.wrapped.parameters():
        getattr(param, "main_grad", param).clone()
    torch.accelerator.synchronize()
    program(twins.plain)
    torch.accelerator.synchronize()
    twins.check()


def twins_with_hooks_on_streams(rank, module, count=2, **options):
    module.to(rank.device)
    streams = new_streams(rank, count)
    keep = give_hooks_streams(module, streams)
    twins = Twins(rank, module, **options)
    del keep
    torch.accelerator.synchronize()
    return twins


@on_ranks(1, 2)
@sharded_or_not
@pytest.mark.parametrize("wire", [torch.float32, BF16])
@pytest.mark.parametrize("setup", ["plain", "reference"])
def test_a_steady_step_never_makes_the_host_wait(rank, shard, wire, setup):
    """Guarantee 7. With no wait between them, these steps also show any race across steps."""
    model = wrap(Stack(dtype=torch.float16).to(rank.device), setup, wire_dtype=wire)
    options = {"shard": shard, "overlap_gather": shard, "loss_scale": "dynamic", "max_grad_norm": 1}
    optimizer = fused(model.parameters(), **options)
    x, tokens = batch(rank), torch.ones((), device=rank.device)
    for step in range(6):
        with no_host_waits(rank) if step > 1 else contextlib.nullcontext():
            with model.no_sync():
                optimizer.scale_loss(loss_of(model(x))).backward()
            if (step, rank.index) != (4, 1):
                route = [(step + rank.index) % 5] + [5] * step
                optimizer.scale_loss(loss_of(model(x, route, reentrant=True))).backward()
            optimizer.step(tokens=tokens)
            optimizer.zero_grad()
    assert model.report().syncs == 6
    rank.assert_same_everywhere(model.parameters())


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_nor_does_one_with_an_optimizer_of_torchs(rank, dtype):
    model = wrap(nn.Sequential(Stack(dtype=dtype), nn.BatchNorm1d(WIDTH)).to(rank.device))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), batch(rank)
    for step in range(4):
        with no_host_waits(rank) if step else contextlib.nullcontext():
            model(x).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    rank.assert_same_everywhere([*model.parameters(), *model.buffers()])


@pytest.mark.cuda
@on_ranks(1)
@sharded_or_not
def test_the_host_runs_ahead_of_a_busy_gpu(rank, shard):
    model = wrap(Stack(dtype=torch.float16).to(rank.device), wire_dtype=BF16)
    optimizer = fused(model.parameters(), shard=shard, overlap_gather=shard, max_grad_norm=1)
    x = batch(rank)
    # The first rounds fill the allocators' caches, pinned memory's among them.
    for _ in range(4):
        torch.cuda.synchronize()
        # About half a second.
        torch.cuda._sleep(1_000_000_000)
        asleep = torch.cuda.current_stream().record_event()
        loss_of(model(x)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert not asleep.query()


@on_ranks(1)
def test_the_report_waits_for_the_sync_that_it_times(rank):
    model = wrap(Stack().to(rank.device))
    loss_of(model(batch(rank))).backward()
    assert (
        model._engine_group.dense.comm.sequencer.record(
            model._engine_group.dense.reducer
        ).exposed_ms()
        > 0
    )


@on_ranks(1)
def test_a_skipped_step_is_announced_once_its_count_has_arrived(rank):
    model = wrap(Stack().to(rank.device))
    optimizer = fused(model.parameters())
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        for factor in (torch.nan, 1):
            (loss_of(model(batch(rank))) * factor).backward()
            optimizer.step()
            optimizer.zero_grad()


def one_weight(rank):
    """The gradient of its sum has the norm 2."""
    weight = nn.Parameter(torch.zeros(4, device=rank.device))
    return weight, wrap(nn.ParameterList([weight]))


@on_ranks(1)
def test_the_norm_is_read_on_another_stream_than_the_steps(rank):
    weight, model = one_weight(rank)
    optimizer, norms = fused(model.parameters()), []
    (logging,) = new_streams(rank, 1)
    for factor in (1, 2, 3):
        hold_up(rank)
        (weight.sum() * factor).backward()
        optimizer.step()
        optimizer.zero_grad()
        with logging:
            hold_up(rank)
            norms.append(optimizer.grad_norm)
        # Waits for the step's stream alone, and lets the next step free this one's outcome.
        assert not optimizer.step_skipped
    torch.accelerator.synchronize()
    assert [norm.item() for norm in norms] == [2, 4, 6]


@on_ranks(1)
def test_the_loss_scale_of_a_step_on_another_stream_outlives_the_next_step(rank):
    weight, model = one_weight(rank)
    scale = DynamicLossScale(initial=4, growth_interval=1)
    optimizer = fused(model.parameters(), loss_scale=scale)
    main, (warm_up,) = torch.accelerator.current_stream(), new_streams(rank, 1)
    with warm_up:
        optimizer.scale_loss(weight.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    main.wait_stream(warm_up)
    # The optimizer keeps a step's outcome until the host has seen it.
    assert not optimizer.step_skipped
    hold_up(rank)
    optimizer.scale_loss(weight.sum()).backward()
    optimizer.step()
    allocate_on_every_stream(rank)
    assert (optimizer.scaler.get_scale(), optimizer.skipped_steps) == (16, 0)


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("case", ["early", "at the end", "local", "late", "unfrozen"])
def test_hooks_on_several_streams(rank, dtype, case):
    module = Stack(dtype=dtype)
    module.layers[0].requires_grad_(case != "unfrozen")
    twins = twins_with_hooks_on_streams(rank, module)
    x = batch(rank)
    if case == "late":
        twins.train(lambda model, _: loss_of(model(x, None, True)).backward(), steps=1)
    (forward,) = new_streams(rank, 1)

    def program(model):
        model.requires_grad_(True)
        route = {"at the end": range(5), "late": [5, *range(6)]}.get(case)
        with forward, model.no_sync() if case == "local" else contextlib.nullcontext():
            hold_up(rank)
            loss = loss_of(
                model(x.detach().requires_grad_(), route, case in ("at the end", "late"))
            )
        torch.accelerator.current_stream().wait_stream(forward)
        loss.backward()
        if case == "local":
            for param in twins.wrapped.parameters():
                param.main_grad.clone()
            model.finish_grad_sync()

    check_afterwards(rank, twins, program)
    assert bool(twins.wrapped.report().late) == (case == "late")


@on_ranks(2)
def test_a_writer_that_returns_no_gradient_on_another_stream_than_its_hook(rank):
    twins = twins_with_hooks_on_streams(rank, FusedStack(), 1, direct_grad_params=WEIGHTS)
    for layer in (*twins.wrapped.layers, *twins.plain.module.layers):
        layer.bias.requires_grad_(False)
    x = batch(rank)
    # In a first backward, a writer's bucket waits for the end.
    loss_of(twins.wrapped(x)).backward()
    twins.wrapped.zero_grad()
    check_afterwards(rank, twins, lambda model: loss_of(model(x)).backward())


@on_ranks(2)
def test_writers_in_two_towers_come_after_the_zeroing_that_backward_begins_with(rank):
    module = FusedStack(depth=2)
    for layer in module.layers:
        layer.weight.grad_added_to_main_grad = False
    twins = Twins(rank, module)
    x = batch(rank).detach()
    twins.run(lambda model: loss_of(model(x)).backward())
    streams = new_streams(rank, 2)

    def program(model):
        losses = []
        for layer, stream in enumerate(streams):
            with stream:
                losses.append(loss_of(model(x, [layer])))
        model.zero_grad() if model is twins.wrapped else twins.plain.totals.clear()
        torch.autograd.backward(losses)

    check_afterwards(rank, twins, program)


@on_ranks(2)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", [Twins, MainGradTwins, functools.partial(Twins, setup="staged")])
def test_an_assigned_gradient_from_another_stream_outlives_its_reader(rank, sparse, kind):
    model = kind(rank, nn.Linear(4, 4, bias=False)).wrapped
    weight = model.module.weight
    maker, user = new_streams(rank, 2)
    with maker:
        grad = torch.eye(4, device=rank.device) * (2 + 4 * rank.index)
        weight.grad = grad.to_sparse().clone() if sparse else grad
        del grad
    user.wait_stream(maker)
    with user:
        hold_up(rank)
        model.finish_grad_sync()
    allocate_on_every_stream(rank)
    torch.accelerator.synchronize()
    assert torch.equal(reduced(weight).cpu(), owned(weight, 4 * torch.eye(4)))


@on_ranks(2)
@pytest.mark.parametrize("used_next", [False, True])
def test_a_16_bit_grad_from_another_stream_outlives_the_next_microbatch(rank, used_next):
    params = nn.ParameterList(torch.zeros(4, dtype=BF16, device=rank.device) for _ in range(2))
    model, ours, theirs = wrap(params), params[rank.index], params[1 - rank.index]
    main, (side,) = torch.accelerator.current_stream(), new_streams(rank, 1)
    with side:
        # Autograd makes no `.grad` for theirs, so gradbuf allocates it, on this stream.
        ours.sum().backward()
    main.wait_stream(side)
    hold_up(rank)
    with model.no_sync():
        (theirs if used_next else ours).sum().backward()
    total = theirs.main_grad.clone()
    model.zero_grad()
    allocate_on_every_stream(rank)
    assert (total == 0.5 + used_next).all()


def test_zeroing_on_another_stream_than_the_construction(device):
    rank = Rank(0, 1, device)
    module = Stack().to(device)
    first, second = new_streams(rank, 2)
    with first:
        hold_up(rank)
        model = wrap(module, "reference")
    with second:
        model.zero_grad_buffer()
        module.layers[0].bias.main_grad.add_(1)
    torch.accelerator.synchronize()
    assert (module.layers[0].bias.main_grad == 1).all()


@on_ranks(2)
@pytest.mark.parametrize("then", ["zero", "shard", "release", "delete"])
def test_the_buffer_changes_hands_between_streams(rank, then):
    module = Stack().to(rank.device)
    x, (first, second, third) = batch(rank), new_streams(rank, 3)
    with first:
        model = wrap(module, init_sync=False)
    with second:
        hold_up(rank)
        loss_of(model(x)).backward()
        model.zero_grad() if then == "zero" else model.zero_grad_buffer()
    with third:
        if then == "zero":
            model.zero_grad_buffer()
        elif then == "shard":
            model._engine_group.dense.shard_gradients()
        elif then == "release":
            model._engine_group.drop_memory()
        else:
            del model
    allocate_on_every_stream(rank)
    torch.accelerator.synchronize()
    for param in module.parameters():
        assert hasattr(param, "main_grad") == (then in ("zero", "shard"))
        assert not getattr(param, "main_grad", torch.zeros(1)).any()


@on_ranks(1)
def test_buckets_of_a_failed_backward_are_awaited_by_every_later_stream(rank):
    model = wrap(Stack().to(rank.device))
    x = batch(rank)
    loss_of(model(x)).backward()
    first, second = new_streams(rank, 2)
    with pytest.raises(ZeroDivisionError):
        loss_of(model(in_backward(x, lambda: 1 / 0))).backward()
    with first:
        model._engine_group.dense.comm.sequencer.check_idle(
            model._engine_group.dense.reducer, "A test"
        )
    with second:
        model.zero_grad_buffer()
    torch.accelerator.synchronize()
    assert not any(param.main_grad.any() for param in model.parameters())


@on_ranks(1)
@pytest.mark.parametrize("setup", ["plain", "staged"])
def test_late_gradients_from_two_streams_are_dropped_with_a_failed_backward(rank, setup):
    """Their sum is allocated on one stream, added to on another, and freed without a reduction."""
    model, x = wrap(Stack(1).to(rank.device), setup), batch(rank)
    loss_of(model(x)).backward()
    if setup == "staged":
        # A sharded `.grad` cannot be converted.
        model.zero_grad()
    side, after = new_streams(rank, 2)
    output = model(in_backward(x, lambda: 1 / 0))
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        # The first forward keeps the old hooks, and the second gets new ones on this stream.
        model.module.double().float()
        loss = loss_of(model(output, [0, 0], reentrant=True))
        with pytest.raises(ZeroDivisionError):
            loss.backward()
    with after:
        model.zero_grad_buffer()
    allocate_on_every_stream(rank)
    torch.accelerator.synchronize()
    assert not any(stored(param).any() for param in model.parameters())


@on_ranks(2)
@pytest.mark.parametrize("mode", ["whole", "sharded", "whole tensors", "shard_grads"])
@pytest.mark.parametrize("waits_on_stream", [True, False])
def test_a_16_bit_wire_sums_on_a_stream_of_its_own(rank, mode, waits_on_stream):
    can = _C.Abilities(waits_on_stream=False, polls=False, needs_own_routes=False)
    real = communicators.abilities
    with mock.patch.object(
        communicators, "abilities", lambda n: real(n) if waits_on_stream or n == "gloo" else can
    ):
        params = nn.ParameterList(torch.zeros(192, device=rank.device) for _ in range(3))
        options = {"wire_dtype": BF16, "shard_grads": mode == "shard_grads"}
        model = wrap(params, process_group=dist.new_group(), **options)
    if mode == "whole tensors":
        mixed(model.parameters(), torch.optim.Adafactor, shard=True)
    elif mode != "whole":
        fused(model.parameters(), shard=True)
    for step in range(1, 3):
        model.zero_grad()
        hold_up(rank)
        sum(param.sum() * step * (1 + 2 * rank.index) for param in params).backward()
        sums = [grad.clone() for grad in model._engine_group.dense.buffer.owned.values()]
        allocate_on_every_stream(rank)
    assert all((grad == 4).all() for grad in sums)


@on_ranks(4)
def test_a_wire_between_nodes_keeps_to_its_stream_when_the_host_starts_each_phase(rank):
    """As over Gloo, which makes communicators for the nodes but cannot wait on a stream."""
    can = _C.Abilities(waits_on_stream=False, polls=False, needs_own_routes=False)
    real, new_like = communicators.abilities, communicators.new_like

    def new_like_as_for_gloo(*arguments):
        with mock.patch.object(communicators, "abilities", real):
            return new_like(*arguments)

    with (
        mock.patch.object(communicators, "abilities", lambda n: real(n) if n == "gloo" else can),
        mock.patch.object(communicators, "new_like", new_like_as_for_gloo),
        placed(rank, "abab") as group,
    ):
        params = nn.ParameterList(torch.zeros(512, device=rank.device) for _ in range(2))
        model = wrap(params, process_group=group, wire_dtype=BF16)
        fused(model.parameters(), shard=True)
        hold_up(rank)
        sum(param.sum() * (1 + 2 * rank.index) for param in params).backward()
        owned = torch.cat([*model._engine_group.dense.buffer.owned.values()])
        allocate_on_every_stream(rank)
        assert owned.tolist() == 256 * [4]


class Towers(nn.Module):
    """Both layers are in one bucket, and the streams fork before either is read."""

    def __init__(self, reads):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.reads = reads

    def forward(self, x, side):
        main = torch.accelerator.current_stream()
        side.wait_stream(main)
        first, second = self.layers
        outputs = [first(x)]
        with side:
            outputs.append(self.reads(first, second, x))
        main.wait_stream(side)
        return sum(outputs)


READS = {
    "another layer": lambda first, second, x: second(x),
    "the same layer": lambda first, second, x: first(x),
    "a bare weight": lambda first, second, x: x @ first.weight,
    "an alias": lambda first, second, x: x @ second.weight.detach(),
}


@on_ranks(2)
@pytest.mark.parametrize("reads", READS)
@pytest.mark.parametrize("side_first", [False, True])
def test_every_stream_that_forked_after_the_step_waits_for_the_gather(rank, reads, side_first):
    module, x = Towers(READS[reads]).to(rank.device), batch(rank).detach()
    main, results = torch.accelerator.current_stream(), []
    for overlap in (False, True):
        model = wrap(copy.deepcopy(module), bucket_cap_mb=1)
        optimizer = fused(model.parameters(), shard=True, overlap_gather=overlap)
        sum(param.square().sum() for param in model.parameters()).backward()
        first, second, after = new_streams(rank, 3)
        optimizer.step()
        for stream in (first, second, after):
            stream.wait_stream(main)
        with torch.no_grad():
            with first if side_first else main:
                output = model(x, second)
            with after:
                results.append((output, model.layers[0].weight.clone()))
        torch.accelerator.synchronize()
    assert_identical(*results)


class OnItsOwnStream(nn.Linear):
    def forward(self, x, stream):
        with stream:
            return super().forward(x), self.bias


@on_ranks(2)
def test_a_layer_that_changes_the_stream_and_hands_its_bias_to_compiled_code(rank):
    module, x = OnItsOwnStream(WIDTH, WIDTH).to(rank.device), batch(rank).detach()
    add = torch.compile(lambda y, bias: y + bias, backend="eager", fullgraph=True)
    main, results = torch.accelerator.current_stream(), []
    for overlap in (False, True):
        model = wrap(copy.deepcopy(module))
        optimizer = fused(model.parameters(), shard=True, overlap_gather=overlap)
        sum(param.square().sum() for param in model.parameters()).backward()
        (side,) = new_streams(rank, 1)
        optimizer.step()
        side.wait_stream(main)
        output, bias = model(x, side)
        main.wait_stream(side)
        results.append(add(output, bias).detach())
    assert_identical(*results)


@on_ranks(2)
def test_the_steps_stream_waits_when_another_ends_the_guards(rank):
    model = wrap(Stack().to(rank.device))
    optimizer = fused(model.parameters(), shard=True, overlap_gather=True)
    loss_of(model(batch(rank))).backward()
    (side,) = new_streams(rank, 1)
    optimizer.step()
    with side:
        model._engine_group.dense.weights.await_gathers()
    assert all(type(param) is nn.Parameter for param in model.parameters())
    rank.assert_same_everywhere([param.clone() for param in model.parameters()])


@on_ranks(2)
def test_the_guards_end_once_the_host_has_seen_the_gather_finish(rank):
    model = wrap(Stack().to(rank.device))
    optimizer = fused(model.parameters(), shard=True, overlap_gather=True)
    x = batch(rank)
    loss_of(model(x)).backward()
    optimizer.step()
    model(x).sum().item()
    model(x)
    assert all(type(param) is nn.Parameter for param in model.parameters())


@on_ranks(1)
def test_skipped_steps_are_read_on_another_stream_than_the_steps(rank):
    model = wrap(Stack(1).to(rank.device))
    optimizer, (side,) = fused(model.parameters()), new_streams(rank, 1)
    loss_of(model(batch(rank))).backward()
    optimizer.step()
    with side:
        assert optimizer.skipped_steps == 0


@on_ranks(2)
def test_a_16_bit_grad_outlives_the_cast_that_another_stream_writes_into_it(rank):
    params = nn.ParameterList(torch.zeros(4, dtype=BF16, device=rank.device) for _ in range(2))
    model, ours, theirs = wrap(params), params[rank.index], params[1 - rank.index]
    (side,) = new_streams(rank, 1)
    with side:
        ours.sum().backward()
    torch.accelerator.current_stream().wait_stream(side)
    # The next pass then has no need to read `.grad`.
    theirs.main_grad.mul_(2)
    theirs.sum().backward()
    model.zero_grad()
    allocate_on_every_stream(rank)
    torch.accelerator.synchronize()
    assert (theirs.main_grad == 1.25).all()


@on_ranks(1)
def test_the_loss_scale_outlives_norms_that_are_taken_on_another_stream(rank):
    model = wrap(Stack(1).to(rank.device))
    optimizer, x = fused(model.parameters(), loss_scale="dynamic"), batch(rank)
    main, (side,) = torch.accelerator.current_stream(), new_streams(rank, 1)
    for step in range(3):
        optimizer.scale_loss(loss_of(model(x))).backward()
        if step == 2:
            side.wait_stream(main)
            with side:
                hold_up(rank)
                norms = list(optimizer.grad_norms().values())
        else:
            optimizer.step()
            optimizer.zero_grad()
    del optimizer
    gc.collect()
    allocate_on_every_stream(rank)
    torch.accelerator.synchronize()
    assert all(0 < norm < 100 for norm in norms)
