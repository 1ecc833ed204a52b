"""optimizer.grad_norms() against the norms of plain autograd's gradients."""

import contextlib
import warnings
from unittest import mock

import pytest
import simulator
import torch
import torch.distributed as dist
from support.oracle import Stack, wrap
from support.ranks import on_ranks
from support.resumable import Net
from support.split_model import groups_for, split_model, true_gradients, values
from support.stepping import (
    BUILDERS,
    Lockstep,
    both_optimizers,
    fused,
    loss_at,
    sharded_or_not,
)
from torch import nn

from gradbuf.integrations import _routing
from gradbuf.kernels import step_kernels


def assert_norms(optimizer, expected):
    """`expected` has each parameter's gradient, or None."""
    norms = optimizer.grad_norms()
    assert list(map(id, norms)) == list(map(id, expected))
    for param, grad in expected.items():
        assert norms[param].device == param.device
        wanted = torch.zeros(()) if grad is None else grad.double().norm().float().cpu()
        # The tolerance of the step's own norm, in Lockstep.
        torch.testing.assert_close(norms[param].cpu(), wanted, rtol=1e-5, atol=0)


def backward(pair, loss_of_model, sync=True):
    for model in (pair.model, pair.plain):
        with contextlib.nullcontext() if sync else model.no_sync():
            pair.optimizer.scale_loss(loss_of_model(model)).backward()


def true_of(pair, factor=1):
    factor /= pair.optimizer.scaler.get_scale()
    grads = (None if grad is None else grad * factor for grad in pair.gradients())
    return dict(zip(pair.model.parameters(), grads, strict=True))


@on_ranks(3)
@both_optimizers
@sharded_or_not
def test_norms_are_reduced_unscaled_and_whole_and_leave_the_step_as_it_was(rank, kind, shard):
    module = Net()
    module.norm, module.layers[3].bias.requires_grad = nn.Identity(), False
    options = {"shard": shard, "overlap_gather": shard, "loss_scale": 8, "max_grad_norm": 0.01}
    pair = Lockstep(rank, module, BUILDERS[kind], **options)
    for step in range(4):
        module.layers[3].bias.requires_grad_(step >= 2)
        pair.plain.module.layers[3].bias.requires_grad_(step >= 2)
        # One rank has no backward, and in the last step the others do not sync either.
        if step == 0 or rank.index != step % 3:
            backward(pair, loss_at(rank, step, [0, 1, 2 + step % 2]), sync=step < 3)
        if step == 1:
            pair.optimizer.scaler.unscale_(pair.optimizer)
        pair.optimizer.grad_norms()
        assert_norms(pair.optimizer, true_of(pair))
        pair.finish_step()
    pair.check()


@pytest.mark.not_sim
@on_ranks(4)
@pytest.mark.parametrize(
    "sizes",
    [{"tensor": 2}, {"pipeline": 2}, {"tensor": 2, "pipeline": 2}, {"tensor": 2, "expert": 2}],
    ids=str,
)
def test_a_split_model(rank, sizes):
    groups = groups_for(**sizes)
    grads = true_gradients(groups, [0])
    for shard in (False, True):
        model = split_model(rank, groups)
        optimizer = fused(model.parameters(), shard=shard)
        model(groups.data.rank(), 0).backward()
        expected = {getattr(model, n): grads[identity] for n, identity in model.identities.items()}
        column = model.identities["column"][:2]
        expected[model.column] = torch.cat([g for i, g in grads.items() if i[:2] == column])
        assert_norms(optimizer, expected)
        optimizer.step()
        assert not optimizer.step_skipped


@pytest.mark.not_sim
@on_ranks(4)
def test_ranks_with_other_numbers_of_experts_and_a_second_wrapper(rank):
    place = rank.index % 2
    names = ["dense", *(f"expert{number}" for number in range(1 + 2 * place))]
    module = nn.ParameterDict({name: torch.zeros(300, device=rank.device) for name in names})
    model = wrap(module, parallel_groups=groups_for(expert=2), expert_params=names[1:])
    other = wrap(nn.ParameterDict({"dense": torch.zeros(300, device=rank.device)}))
    ignored = nn.Parameter(torch.ones(2, device=rank.device), requires_grad=False)
    optimizer = fused([ignored, *model.parameters()], shard=True)
    expected = {ignored: None}
    for seed, wrapper in enumerate([model, other]):
        if wrapper is other:
            optimizer.add_param_group({"params": list(other.parameters())})
        loss = 0
        for number, (name, param) in enumerate(wrapper.module.items()):
            holders = range(4) if name == "dense" else range(place, 4, 2)
            loss = loss + param @ values(seed, number, rank.index).to(rank.device)
            expected[param] = sum(values(seed, number, holder) for holder in holders) / 4
        loss.backward()
        assert_norms(optimizer, expected)


@on_ranks(2)
@sharded_or_not
def test_a_frameworks_scale_is_left_out_and_its_clipping_is_not(rank, shard):
    pair = Lockstep(rank, Stack(3), fused, shard=shard)
    params = list(pair.model.parameters())
    loss_at(rank, 0)(pair.plain).backward()
    (loss_at(rank, 0)(pair.model) * 64).backward()
    pair.optimizer._gradients.use_framework_scale(torch.full((1,), 64.0, device=rank.device))
    expected = true_of(pair)
    assert_norms(pair.optimizer, expected)
    _routing.clip_by_norm([pair.optimizer], params, 0.01, return_norm=False)
    total = torch.nn.utils.get_total_norm(list(expected.values()))
    assert_norms(pair.optimizer, true_of(pair, 0.01 / (total + 1e-6)))


@on_ranks(2)
def test_an_overflow_shows_in_its_own_parameter_alone(rank):
    module = nn.ParameterList(torch.zeros(9000, device=rank.device) for _ in range(3))
    model = wrap(module, bucket_cap_mb=1)
    optimizer = fused(model.parameters(), shard=True)
    slopes = torch.full((3, 9000), 2.0, device=rank.device)
    slopes[1, 5] = torch.inf if rank.index else 0
    torch.autograd.backward(list(module), list(slopes))
    slopes[1, 5] = torch.inf
    assert_norms(optimizer, dict(zip(module, slopes, strict=True)))


@pytest.mark.not_sim
@on_ranks(4)
@pytest.mark.parametrize("sizes", [{"expert": 2}, {"tensor": 2}], ids=str)
def test_an_aborted_step_has_zeros(rank, sizes):
    groups = groups_for(**sizes)
    model = split_model(rank, groups)
    optimizer = fused(model.parameters(), shard=True)
    warnings.filterwarnings("ignore", ".*aborted this step")
    model.abort_step() if rank.index == 3 else model(groups.data.rank(), 0).backward()
    # As with step(), the rank that aborted must come only if other groups have part of the model.
    if rank.index != 3 or "tensor" in sizes:
        assert_norms(optimizer, dict.fromkeys(model.parameters()))
    optimizer.step()
    assert optimizer.step_skipped


@pytest.mark.not_sim
@on_ranks(2)
def test_under_join(rank):
    model = wrap(nn.ParameterList([torch.zeros(4, device=rank.device)]))
    optimizer, (param,) = fused(model.parameters()), model.parameters()
    with model.join():
        for step in range(1 + rank.index):
            param.sum().backward()
            assert_norms(optimizer, {param: torch.ones(4) / (1 + step)})
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.not_sim
@on_ranks(2)
@both_optimizers
@sharded_or_not
def test_it_refuses_gradients_that_a_step_has_used(rank, kind, shard):
    model = wrap(nn.ParameterList([torch.zeros(200, device=rank.device)]))
    optimizer, (param,) = BUILDERS[kind](model.parameters(), shard=shard), model.parameters()
    param.sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="between the last backward and step"):
        optimizer.grad_norms()
    for owner in (optimizer, model, model.module):
        for set_to_none in (False, True):
            optimizer.step()
            owner.zero_grad(set_to_none)
            if rank.index:
                param.sum().backward()
            assert_norms(optimizer, {param: torch.full((200,), 0.5)})


@on_ranks(2)
@sharded_or_not
def test_all_ranks_raise_if_only_one_calls_it(rank, shard):
    pair = Lockstep(rank, Stack(2), fused, shard=shard)
    backward(pair, loss_at(rank, 0))
    with pytest.raises(RuntimeError, match=r"grad_norms\(\)"):
        pair.optimizer.step() if rank.index else pair.optimizer.grad_norms()
    pair.finish_step()
    pair.check()


@pytest.mark.sim
@on_ranks(4)
@pytest.mark.parametrize("sizes", [{"expert": 2}, {"tensor": 2, "expert": 2}], ids=str)
def test_it_takes_one_collective_and_the_host_reads_nothing(rank, sizes):
    groups = groups_for(**sizes)
    model = split_model(rank, groups)
    optimizer = fused(model.parameters(), shard=True, loss_scale="dynamic")
    comms = [engine.comm.buckets for engine in model._engine_group.engines]
    comms += [dist.group.WORLD, groups.data, groups.tensor, groups.expert, groups.expert_data]

    def collectives():
        backends = (comm._get_backend(rank.device) for comm in set(comms))
        return sum(backend._get_sequence_number_for_group() for backend in backends)

    # Once in a process, the host waits for the kernels' check and for a communicator to connect.
    step_kernels.select(rank.device)
    dist.all_reduce(torch.zeros(1, device=rank.device))
    for step in range(2):
        optimizer.scale_loss(model(groups.data.rank(), step)).backward()
        before = collectives()
        # The hosts agree on the message's layout once.
        with mock.patch("gradbuf.optim._norms._united", None) if step else contextlib.nullcontext():
            assert simulator.count(optimizer.grad_norms).host_waits == 0
        assert collectives() - before == 1
        optimizer.step()
        optimizer.zero_grad()
