"""What is refused at construction, and what the ranks take from rank 0."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.oracle import WIDTH, Stack, Twins, batch, loss_of, normal_step, wrap
from support.ranks import Rank, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, distribute_tensor

import gradbuf
from gradbuf._comm import communicators, context


def dtensor(rank):
    mesh = init_device_mesh(rank.device.type, (rank.world,))
    return distribute_tensor(torch.ones(2), mesh, [Replicate()])


BAD_PARAMETERS = {
    "meta device": lambda rank: nn.Parameter(torch.ones(2, device="meta")),
    "lazy": lambda rank: nn.UninitializedParameter(),
    "float8": lambda rank: nn.Parameter(rank.randn(2, dtype=torch.float8_e5m2)),
    "DTensor": lambda rank: nn.Parameter(dtensor(rank)),
    "not a dense": lambda rank: nn.Parameter(rank.randn(2).to_sparse()),
}


def assert_refused(rank, module, error, match, **options):
    params = list(module.layers.parameters())
    for param in params:
        nn.init.constant_(param, rank.index)
    with pytest.raises(error, match=match):
        gradbuf.DistributedDataParallel(module, **{"fp32_grads": True} | options)
    for param in params:
        assert (param == rank.index).all()
        assert not vars(param) and param.grad_dtype == param.dtype


@on_ranks(2)
@pytest.mark.parametrize("kind", BAD_PARAMETERS)
def test_a_bad_parameter_is_named(rank, kind):
    module = Stack(dtype=torch.bfloat16).to(rank.device)
    module.odd = BAD_PARAMETERS[kind](rank)
    assert_refused(rank, module, ValueError, f"'odd'.*{kind}")
    model = wrap(module, ignored_params=["odd"])
    loss_of(model(batch(rank))).backward()
    rank.assert_same_everywhere(param.grad for param in module.layers.parameters())


@on_ranks(1)
def test_parameters_on_several_devices(rank):
    module = Stack().to(rank.device)
    module.far = nn.Parameter(torch.ones(2))
    # A machine without a GPU has no second device, so there the parameter claims one.
    other = torch.device("cuda:1" if rank.device.type == "cpu" else "cpu")
    module.far.__class__ = type("Elsewhere", (nn.Parameter,), {"device": other})
    assert_refused(rank, module, ValueError, f"'far' is on {other} but 'layers.0.weight' is on")


@on_ranks(2)
@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"bucket_cap_mb": 0}, "bucket_cap_mb must be a positive"),
        ({"bucket_cap_mb": -1}, "bucket_cap_mb must be a positive"),
        ({"bucket_cap_mb": float("nan")}, "bucket_cap_mb must be a positive"),
        ({"bucket_cap_mb": "25"}, "bucket_cap_mb must be a positive"),
        ({"bucket_cap_mb_list": [1, 0]}, "bucket_cap_mb_list must be a positive"),
        ({"mixed_precision": "bf16"}, "mixed_precision is not supported"),
        ({"lazy_bucket_allocation": True}, "lazy_bucket_allocation is not supported"),
        ({"device_ids": [7]}, "device_ids"),
        ({"ignored_params": ["typo"]}, "ignored_params has 'typo'"),
        ({"direct_grad_params": ["typo"]}, "direct_grad_params has 'typo'"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(rank, options, match):
    assert_refused(rank, Stack().to(rank.device), ValueError, match, **options)


@on_ranks(1)
def test_things_that_are_no_model(rank):
    with pytest.raises(TypeError, match="not list"):
        wrap([])
    with pytest.raises(ValueError, match="no parameter"):
        wrap(nn.ReLU())
    with pytest.raises(ValueError, match="DistributedDataParallel already"):
        wrap(wrap(Stack().to(rank.device)))


@on_ranks(3)
def test_bad_input_on_one_rank_raises_on_all(rank):
    module = Stack().to(rank.device)
    module.odd = BAD_PARAMETERS["float8"](rank).requires_grad_(rank.index == 1)
    error = ValueError if rank.index == 1 else RuntimeError
    assert_refused(rank, module, error, r"'odd' is torch\.float8")


@on_ranks(3)
@pytest.mark.parametrize(
    ("difference", "match"),
    [
        ("shape", r"'layers\.3\.weight'.*\(8, 8\).*but rank 2 has.*\(9, 8\)"),
        ("dtype", r"'layers\.3\.weight'.*float32.*but rank 2 has.*bfloat16"),
        ("frozen", r"trainable parameter 'layers\.3\.weight'.*but rank 2 has frozen"),
        ("count", r"rank 0 has nothing more, but rank 2 has.*'layers\.6\.weight'"),
        ("buffer", r"rank 2 has buffer 'extra'"),
        ("bucket_cap_mb", r"bucket_cap_mb=None, but rank 2 has bucket_cap_mb=1\b"),
        ("fp32_grads", "fp32_grads=True, but rank 2 has fp32_grads=False"),
    ],
)
def test_ranks_that_differ_all_raise(rank, difference, match):
    module, options = Stack(), {}
    if rank.index == 2:
        {
            "shape": lambda: module.layers.__setitem__(3, nn.Linear(WIDTH, 9)),
            "dtype": module.layers[3].bfloat16,
            "frozen": lambda: module.layers[3].requires_grad_(False),
            "count": lambda: module.layers.append(nn.Linear(1, 1)),
            "buffer": lambda: module.register_buffer("extra", torch.ones(1)),
            "bucket_cap_mb": lambda: options.update(bucket_cap_mb=1),
            "fp32_grads": lambda: options.update(fp32_grads=False),
        }[difference]()
    assert_refused(rank, module.to(rank.device), RuntimeError, match, **options)
    torch.manual_seed(0)
    Twins(rank, Stack()).train(lambda model, step: loss_of(model(batch(rank))).backward(), 1)


@on_ranks(2)
@pytest.mark.parametrize(
    ("options", "weights", "buffers_at_first", "buffers_later"),
    [
        ({}, True, True, True),
        ({"init_sync": False}, False, False, True),
        ({"broadcast_buffers": False}, True, False, False),
        ({"forward_sync_buffers": False}, True, True, False),
    ],
    ids=str,
)
def test_what_is_taken_from_rank_0(rank, options, weights, buffers_at_first, buffers_later):
    module = nn.Linear(2, 2).to(rank.device)
    module.bias.requires_grad_(False)
    module.register_buffer("tally", torch.full((2,), rank.index, device=rank.device))
    for param in module.parameters():
        nn.init.constant_(param, rank.index)
    model = wrap(module, **options)
    assert all((param == (0 if weights else rank.index)).all() for param in module.parameters())
    assert (module.tally == (0 if buffers_at_first else rank.index)).all()
    module.tally = torch.full_like(module.tally, 5 + rank.index)
    model(rank.randn(2)).sum().backward()
    assert (module.tally == (5 if buffers_later else 5 + rank.index)).all()


@on_ranks(2)
def test_buffers_that_a_retained_graph_saved(rank):
    def program(model, step):
        output = model(batch(rank, step))
        output.sin().sum().backward(retain_graph=True)
        output.cos().sum().backward()

    Twins(rank, nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))).train(program)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.register_buffer("noise", torch.zeros(1))

    def forward(self, noise):
        return (self.weight * self.noise.fill_(noise)).sum()


@on_ranks(2)
def test_a_retained_graph_keeps_its_ranks_own_buffer_values(rank):
    model = wrap(Noisy().to(rank.device))
    loss = model(1 + 2 * rank.index)
    loss.backward(retain_graph=True)
    assert model.noise.item() == 1
    loss.backward()
    assert model.weight.grad.item() == 4


@on_ranks(2)
def test_a_buffer_that_grows_on_one_rank_raises_on_all(rank):
    module = Stack().to(rank.device)
    module.register_buffer("cache", rank.randn(2))
    model = wrap(module)
    module.cache = rank.randn(2 + rank.index)
    with pytest.raises(RuntimeError, match="buffer's shape"):
        loss_of(model(batch(rank))).backward()


@on_ranks(1)
def test_a_parameter_that_is_added_or_resized_later_raises(rank):
    model = wrap(Stack().to(rank.device))
    model.module.adapter = nn.Linear(1, 1).requires_grad_(False)
    model(batch(rank))
    model.module.adapter.requires_grad_()
    with pytest.raises(RuntimeError, match=r"'adapter\.weight' was added or replaced"):
        model(batch(rank))
    del model.module.adapter
    model = wrap(model.module)
    model.layers[0].bias.data = rank.randn(3)
    with pytest.raises(RuntimeError, match=r"'layers\.0\.bias' is now \[3\]"):
        model.layers[1].bias.sum().backward()


@on_ranks(2)
def test_wrappers_may_share_only_frozen_parameters(rank):
    shared = nn.Linear(WIDTH, WIDTH)
    modules = [nn.Sequential(shared, Stack()).to(rank.device) for _ in range(2)]
    first = wrap(modules[0])
    with pytest.raises(ValueError, match=r"'0\.weight' already has a main_grad"):
        wrap(modules[1])
    del first
    shared.requires_grad_(False)
    models = [wrap(module) for module in modules]
    sum(loss_of(model(batch(rank))) for model in models).backward()
    rank.assert_same_everywhere(p.grad for module in modules for p in module[1].parameters())


@on_ranks(3)
def test_sub_groups_after_unequal_numbers_of_groups(rank):
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    for _ in range(1 + rank.index % 2):
        twins = Twins(rank, Stack(), process_group=groups[rank.index % 2])
        twins.train(lambda model, step: loss_of(model(batch(rank, step))).backward())
    with pytest.raises(ValueError, match="not a member"):
        wrap(Stack(), process_group=groups[1 - rank.index % 2])


@on_ranks(2)
def test_a_device_mesh(rank):
    mesh = init_device_mesh(rank.device.type, (1, 2), mesh_dim_names=("tp", "dp"))
    with pytest.raises(ValueError, match="device_mesh has 2 dimensions"):
        wrap(Stack(), device_mesh=mesh)
    twins = Twins(rank, Stack(), device_mesh=mesh["dp"])
    twins.train(lambda model, step: loss_of(model(batch(rank, step))).backward())


@on_ranks(2)
def test_agreements_do_without_a_host_connection(rank):
    connect = communicators.new_gloo
    calls = []

    def first_fails_on_rank_1(*arguments):
        calls.append(connect(*arguments))
        if len(calls) == 1 and rank.index == 1:
            raise RuntimeError("no route")
        return calls[-1]

    with (
        mock.patch.object(communicators, "new_gloo", first_fails_on_rank_1),
        mock.patch.dict(context._unreachable),
    ):
        with pytest.warns(RuntimeWarning, match=r"Gloo cannot connect \(rank 1: no route"):
            twins = Twins(rank, Stack(), process_group=dist.new_group())
    twins.train(lambda model, step: loss_of(model(batch(rank), [step, 4 + rank.index])).backward())


def test_without_a_process_group_it_is_one_rank(device):
    rank = Rank(0, 1, device)
    twins = Twins(rank, Stack(dtype=torch.bfloat16))

    def program(model, step):
        loss_of(model(batch(rank, step), [step, 5], reentrant=step == 2)).backward()
        model.finish_grad_sync()

    with twins.wrapped.join():
        assert twins.train(program)[-1].collectives == 0


def test_a_forgotten_process_group_under_a_launcher():
    with (
        mock.patch.dict(os.environ, WORLD_SIZE="2"),
        pytest.raises(RuntimeError, match="init_proc"),
    ):
        wrap(Stack())


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16])
def test_frozen_tensors_of_a_type_that_the_back_end_lacks(rank, dtype):
    module = Stack(1)
    module.base = nn.Parameter(torch.full((4,), 1 + rank.index).to(dtype), requires_grad=False)
    module.register_buffer("scales", torch.tensor(2 + 2 * rank.index).to(dtype))
    Twins(rank, module).train(normal_step(rank), steps=1)
    assert module.base.cpu().float().tolist() == [1] * 4 and module.scales.cpu().float() == 2
