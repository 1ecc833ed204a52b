"""parallel_groups(), and gradients and norms of a model that is split across ranks."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from support.oracle import Stack, in_backward, owned, wrap
from support.ranks import on_ranks
from support.split_model import Split, groups_for, split_model, true_gradients, values
from support.stepping import BUILDERS, both_optimizers, fused, sharded_or_not
from torch import nn

import gradbuf
from gradbuf.integrations import _routing

LAYOUTS = [
    {"tensor": 2},
    {"pipeline": 2},
    {"expert": 2},
    {"expert": 4},
    {"tensor": 2, "pipeline": 2},
    {"tensor": 2, "expert": 2},
]


@on_ranks(4)
def test_every_rank_has_every_group(rank):
    def members(groups, *axes):
        return [dist.get_process_group_ranks(getattr(groups, axis)) for axis in axes]

    me = rank.index
    near, far = [me & 2, me & 2 | 1], [me & 1, me & 1 | 2]
    assert members(groups_for(tensor=2), "tensor", "data", "pipeline") == [near, far, [me]]
    assert members(groups_for(pipeline=2), "data", "pipeline", "expert_data") == [near, far, near]
    assert members(groups_for(expert=2), "expert", "expert_data", "data") == [
        near,
        far,
        [0, 1, 2, 3],
    ]
    assert groups_for(tensor=2).mesh["data"].size() == 2


@on_ranks(4)
def test_sizes_that_do_not_fit_raise_on_every_rank(rank):
    for sizes, message in [
        ({"tensor": 8}, r"tensor=8 does not divide the 4 ranks. Sizes that fit: \[1, 2, 4\]"),
        ({"pipeline": 3}, r"pipeline=3 does not divide the 4 ranks. Sizes that fit: \[1, 2, 4\]"),
        ({"tensor": 2, "pipeline": 4}, r"the 2 ranks that tensor=2 leaves of 4.*\[1, 2\]"),
        ({"data": 1, "tensor": 2}, r"data must be 2.*\(4, 1, 1\), \(2, 1, 2\)"),
        ({"tensor": 2, "expert": 4}, r"the 2 data-parallel ranks. Sizes that fit: \[1, 2\]"),
        ({"tensor": 0}, "positive integer, not 0"),
        ({"data": 4.0}, "positive integer, not 4.0"),
        ({"tensor": 1 + rank.index // 3}, "rank 3 has tensor=2"),
    ]:
        with pytest.raises(ValueError, match=message):
            gradbuf.parallel_groups(**sizes)


def assert_gradients(model, expected):
    for name, param in model.module.named_parameters():
        want = expected[model.identities[name]].to(param.device)
        torch.testing.assert_close(owned(param, param.main_grad), owned(param, want))


@on_ranks(4)
@pytest.mark.parametrize("sizes", LAYOUTS, ids=str)
@both_optimizers
@sharded_or_not
def test_the_norm_counts_each_element_once(rank, sizes, kind, shard):
    groups = groups_for(**sizes)
    model = split_model(rank, groups)
    # The first broadcast stays within the ranks that hold the same tensor.
    assert all(
        torch.equal(getattr(model, n).cpu(), values(*i)) for n, i in model.identities.items()
    )
    optimizer = BUILDERS[kind](model.parameters(), shard=shard, max_grad_norm=1)
    for step in range(3):
        with model.no_sync() if step == 1 else contextlib.nullcontext():
            model(groups.data.rank(), step).backward()
    expected = true_gradients(groups, range(3))
    assert_gradients(model, expected)
    last_stage = groups.pipeline.rank() == groups.pipeline.size() - 1
    optimizer.step(tokens=5 if last_stage else None)
    norm = torch.cat(list(expected.values())).norm() / 5
    torch.testing.assert_close(optimizer.grad_norm.cpu(), norm)
    rank.assert_same_everywhere([optimizer.grad_norm.reshape(1)])


@on_ranks(4)
@pytest.mark.parametrize("sizes", [{"expert": 2}, {"tensor": 2}], ids=str)
@sharded_or_not
def test_a_framework_clips_by_the_whole_models_norm(rank, sizes, shard):
    groups = groups_for(**sizes)
    model = split_model(rank, groups)
    params = list(model.parameters())
    optimizer = fused(params, shard=shard)
    model(groups.data.rank(), 0).backward()
    for refused in [([optimizer], params, 1, 1), ([optimizer], params[:1], 1), ([], params, 1)]:
        with pytest.raises(ValueError, match="split across ranks"):
            _routing.clip_by_norm(*refused)
    expected = true_gradients(groups, [0])
    norm = torch.cat(list(expected.values())).norm()
    torch.testing.assert_close(_routing.clip_by_norm([optimizer], params, 1).cpu(), norm)
    assert_gradients(model, {identity: grad / norm for identity, grad in expected.items()})


@on_ranks(4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_experts_grad_that_is_edited_assigned_or_replaced(rank, dtype):
    groups = groups_for(expert=2)
    module = nn.ParameterDict({"dense": torch.zeros(4), "expert": torch.zeros(4, dtype=dtype)})
    module["expert"].allreduce = False
    model = wrap(module.to(rank.device), parallel_groups=groups)
    for total in (0.5, 1.0):
        module["expert"].sum().backward()
        assert (module["expert"].grad == total).all()
    expert = module["expert"]
    expert.grad.mul_(3)
    expert.sum().backward()
    assert (expert.main_grad == 3.5).all() and module["dense"].grad is None
    for _ in range(2):
        model.zero_grad_buffer()
        expert.grad = torch.ones_like(expert)
        model.finish_grad_sync()
        assert (expert.main_grad == 0.5).all()
    expert.grad = expert.grad * 3
    with pytest.raises(RuntimeError, match="expert 'expert' was replaced or refilled after a sync"):
        expert.sum().backward()


@on_ranks(2)
@pytest.mark.parametrize("stepped", ["dense", "expert"])
def test_an_experts_grad_may_be_refilled_only_after_its_own_step(rank, stepped):
    module = nn.Linear(4, 4)
    module.bias.allreduce = False
    model = wrap(module.to(rank.device), parallel_groups=groups_for(expert=2))
    x = torch.ones(4, device=rank.device)
    model(x).sum().backward()
    torch.optim.SGD([module.bias if stepped == "expert" else module.weight]).step()
    model.zero_grad(set_to_none=False)
    module.bias.grad += torch.autograd.grad(model(x).sum(), module.bias)[0]
    if stepped == "expert":
        model.finish_grad_sync()
        assert (module.bias.main_grad == 0.5).all()
    else:
        with pytest.raises(RuntimeError, match="replaced or refilled after a sync"):
            model.finish_grad_sync()


@on_ranks(4)
@sharded_or_not
def test_ranks_that_skip_backward_or_reach_no_expert(rank, shard):
    groups = groups_for(expert=2)
    model = split_model(rank, groups)
    optimizer = fused(model.parameters(), shard=shard)
    for absent in ([1], [0, 2]):
        for step in () if rank.index in absent else range(2):
            model(rank.index, step).backward()
        optimizer.step()
        assert_gradients(model, true_gradients(groups, range(2), absent))
        optimizer.zero_grad()
    model.module(rank.index, 0, Split.KINDS if rank.index else ["tied"]).backward()
    want = true_gradients(groups, [0], absent=[0])[model.identities["expert"]].to(rank.device)
    expert = model.module.expert
    torch.testing.assert_close(owned(expert, expert.main_grad), owned(expert, want))
    assert [bucket.parameters for bucket in model.report().buckets][-1] == ("expert",)


@on_ranks(4)
def test_a_dropped_microbatch_in_which_one_rank_reached_no_expert(rank):
    groups = groups_for(expert=2)
    model = split_model(rank, groups)
    with model.no_sync():
        model(rank.index, 0, Split.KINDS if rank.index else ["tied"]).backward()
    model.zero_grad()
    model(rank.index, 1).backward()
    assert_gradients(model, true_gradients(groups, [1]))


@on_ranks(4)
@pytest.mark.parametrize("event", ["backward", "abort"])
def test_experts_follow_when_a_rank_is_busy_with_another_wrapper(rank, event):
    groups = groups_for(expert=2)
    model, other = split_model(rank, groups), wrap(nn.Linear(1, 1).to(rank.device))
    optimizer = fused([*model.parameters(), *other.parameters()])
    warning = pytest.warns(RuntimeWarning, match="aborted")
    with warning if event == "abort" else contextlib.nullcontext():
        if rank.index:
            (model(rank.index, 0) + other.bias.sum()).backward()
        elif event == "abort":
            other.abort_step()
        else:
            other.bias.sum().backward()
    assert_gradients(model, true_gradients(groups, [] if event == "abort" else [0], absent=[0]))
    optimizer.step()
    optimizer.zero_grad()
    # Only one group of experts has a rank in backward, and its second has no experts.
    if rank.index == 1:
        model(rank.index, 1).backward()
        other.bias.sum().backward()
    optimizer.step()
    assert_gradients(model, true_gradients(groups, [1], absent=[0, 2, 3]))


@on_ranks(4)
@sharded_or_not
def test_a_gradient_that_is_set_aside_during_a_forward(rank, shard):
    groups = groups_for(expert=2)
    model = split_model(rank, groups)
    fused(model.parameters(), shard=shard)
    model(rank.index, 0).backward()
    kept = [param.grad for param in model.parameters()]
    model.zero_grad()
    loss = model(rank.index, 1)
    for param, grad in zip(model.parameters(), kept, strict=True):
        param.grad = grad
    if shard:
        with pytest.raises(RuntimeError, match="is sharded"):
            model.finish_grad_sync()
    else:
        loss.backward()
        assert_gradients(model, true_gradients(groups, [0, 1]))


@on_ranks(4)
def test_two_wrappers_with_experts_and_buffers_and_a_rank_without_backward(rank):
    groups, models = groups_for(expert=2), []
    for _ in range(2):
        module = Split(groups)
        module.count = nn.Buffer(torch.zeros(1))
        models.append(
            wrap(module.to(rank.device), parallel_groups=groups, expert_params=["expert"])
        )
    optimizer = fused(nn.ModuleList(models).parameters())
    if rank.index:
        sum(model(rank.index, 0) for model in models).backward()
    optimizer.step()
    for model in models:
        assert_gradients(model, true_gradients(groups, [0], absent=[0]))


def fail():
    raise MemoryError


@on_ranks(4)
@pytest.mark.parametrize("sizes", [{"expert": 2}, {"tensor": 2}], ids=str)
@pytest.mark.parametrize("fault", ["abort", "overflow"])
def test_a_fault_on_one_rank_skips_the_step_on_all(rank, sizes, fault):
    groups = groups_for(**sizes)
    model = split_model(rank, groups)
    optimizer = fused(model.parameters(), shard=True, loss_scale="dynamic")
    before = copy.deepcopy(model.state_dict())
    loss = optimizer.scale_loss(model(groups.data.rank(), 0))
    warned = fault == "abort" and 3 in dist.get_process_group_ranks(groups.data)
    with pytest.warns(RuntimeWarning, match="aborted") if warned else contextlib.nullcontext():
        if rank.index != 3:
            loss.backward()
        elif fault == "overflow":
            (loss + model.expert.sum() * torch.inf).backward()
        else:
            with pytest.raises(MemoryError):
                in_backward(loss, fail).backward()
            model.abort_step()
    assert not warned or all(param.grad is None for param in model.parameters())
    optimizer.step()
    optimizer.zero_grad()
    assert optimizer.step_skipped and optimizer.skipped_steps == (fault == "overflow")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    (optimizer.scale_loss(model(groups.data.rank(), 1)) / optimizer.scaler.get_scale()).backward()
    assert_gradients(model, true_gradients(groups, [1]))
    optimizer.step()
    assert not optimizer.step_skipped


@on_ranks(4)
def test_the_data_group_alone_is_enough_for_the_norm(rank):
    groups = groups_for(tensor=2)
    model = wrap(Split(groups).to(rank.device), device_mesh=groups.mesh["data"])
    optimizer = fused(model.parameters())
    model(groups.data.rank(), 0).backward()
    optimizer.step()
    norm = torch.cat(list(true_gradients(groups, [0]).values())).norm()
    torch.testing.assert_close(optimizer.grad_norm.cpu(), norm)


@on_ranks(4)
def test_an_experts_buffers_stay_with_it(rank):
    groups = groups_for(expert=2)
    module = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2)).to(rank.device)
    for norm in module:
        norm.running_mean.fill_(rank.index)
    wrap(module, parallel_groups=groups, expert_params=module[1].parameters())
    assert [norm.running_mean[0] for norm in module] == [0, rank.index % 2]


@on_ranks(4)
def test_what_is_refused(rank):
    groups, module = groups_for(expert=2), Stack(1).to(rank.device)
    with pytest.raises(ValueError, match=r"'layers.0.bias' is an expert.*parallel_groups"):
        wrap(module, expert_params=["layers.0.bias"])
    with pytest.raises(ValueError, match="every parameter is an expert's"):
        wrap(module, parallel_groups=groups, expert_params=module.parameters())
    with pytest.raises(ValueError, match="replaces process_group"):
        wrap(module, parallel_groups=groups, process_group=groups.expert)
    with pytest.raises(RuntimeError, match="split across ranks"):
        split_model(rank, groups).join()
