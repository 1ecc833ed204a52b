"""Training patterns that wrappers get wrong, each against plain autograd."""

import pytest
import torch
import torch.distributed as dist
from support.oracle import ALL_SETUPS, WIDTH, Stack, Twins, batch, in_backward, loss_of, owned, wrap
from support.ranks import on_ranks
from torch import nn

pytestmark = pytest.mark.parametrize("setup", ALL_SETUPS)


def train_routes(rank, setup, route_of, **options):
    def program(model, step):
        loss_of(model(batch(rank, step), route_of(step), **options)).backward()

    return Twins(rank, Stack(), setup).train(program)


@on_ranks(1, 2, 3)
def test_01_every_layer_used(rank, setup):
    for report in train_routes(rank, setup, lambda step: range(6)):
        assert len(report.buckets) == 6
        assert not report.unused and not report.late


@on_ranks(1, 2, 3)
def test_02_two_layers_never_used(rank, setup):
    for report in train_routes(rank, setup, lambda step: [0, 2, 3, 4]):
        assert {name.split(".")[1] for name in report.unused} == {"1", "5"}


@on_ranks(1, 2, 3)
def test_03_two_decoders_alternate(rank, setup):
    train_routes(rank, setup, lambda step: [0, 1, 2, 3] if step % 2 else [0, 1, 4, 5])


@on_ranks(2, 3)
def test_04_each_rank_and_step_picks_another_expert(rank, setup):
    train_routes(rank, setup, lambda step: [0, 1 + (rank.index + step) % 4, 5])


class TwoHeads(Stack):
    def forward(self, x):
        trunk = super().forward(x, [0, 1])
        return super().forward(trunk, [2, 3]), super().forward(trunk, [4, 5])


@on_ranks(1, 2, 3)
def test_05_only_one_of_two_outputs_is_in_the_loss(rank, setup):
    def program(model, step):
        loss_of(model(batch(rank, step))[step % 2]).backward()

    Twins(rank, TwoHeads(), setup).train(program)


@on_ranks(2, 3)
def test_06_ranks_run_the_layers_in_opposite_orders(rank, setup):
    train_routes(rank, setup, lambda step: range(6)[:: -1 if rank.index % 2 else 1])


@on_ranks(1, 2, 3)
def test_07_a_layer_is_used_only_under_no_sync(rank, setup):
    def program(model, step):
        with model.no_sync():
            loss_of(model(batch(rank, step + 10))).backward()
        loss_of(model(batch(rank, step), [0, 1, 2, 4, 5])).backward()

    Twins(rank, Stack(), setup).train(program)


@on_ranks(1, 2, 3)
def test_08_reentrant_checkpoints_with_a_dropped_layer(rank, setup):
    def route_of(step):
        return [layer for layer in range(6) if layer != (2 * rank.index + step) % 6]

    train_routes(rank, setup, route_of, reentrant=True)


@on_ranks(2, 3)
def test_09_a_checkpointed_layer_is_applied_more_often_than_before(rank, setup):
    def route_of(step):
        return [0, 1] + [2] * (3 if step >= 2 and rank.index == 1 else 2) + [3, 4, 5]

    reports = train_routes(rank, setup, route_of, reentrant=True)
    assert [set(report.late) for report in reports] == [
        set(),
        set(),
        {"layers.2.weight", "layers.2.bias"},
        set(),
    ]


@on_ranks(1, 2, 3)
def test_10_two_backwards_of_one_forward(rank, setup):
    def program(model, step):
        output = model(batch(rank, step))
        loss_of(output).backward(retain_graph=True)
        output.sum().backward()

    Twins(rank, Stack(), setup).train(program)


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("reentrant", [False, True])
def test_11_the_wrapper_is_never_called(rank, setup, reentrant):
    def program(model, step):
        loss_of(model.module(batch(rank, step), reentrant=reentrant)).backward()

    reports = Twins(rank, Stack(), setup).train(program)
    assert [report.syncs for report in reports] == [1, 2, 3, 4]


@on_ranks(1, 2, 3)
def test_12_a_weight_is_used_only_in_a_penalty(rank, setup):
    def program(model, step):
        loss = loss_of(model(batch(rank, step), range(5)))
        (loss + (rank.index + 1) * model.module.layers[5].weight.square().sum()).backward()

    Twins(rank, Stack(), setup).train(program)


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("bypass", [False, True])
def test_13_layers_are_unfrozen_after_wrapping(rank, setup, bypass):
    def program(model, step):
        if step == 2:
            model.requires_grad_(False).module.layers[:3].requires_grad_(True)
        if step == 3:
            model.requires_grad_(True)
        loss_of((model.module if bypass else model)(batch(rank, step))).backward()

    module = Stack()
    module.layers[:3].requires_grad_(False)
    reports = Twins(rank, module, setup).train(program)
    assert reports[1].buffer_bytes * 2 == reports[2].buffer_bytes == reports[3].buffer_bytes


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))

    def forward(self, gradient):
        return (self.weight * gradient).sum()


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("fp32_grads", [False, True])
@pytest.mark.parametrize("sync_each", [False, True])
def test_14_small_bf16_gradients_are_not_lost(rank, setup, fp32_grads, sync_each):
    model = wrap(Scalar().to(rank.device), setup, fp32_grads=fp32_grads)
    for index, gradient in enumerate([1.0] + [2**-9] * 8):
        model.require_backward_grad_sync = sync_each or index == 8
        model(gradient).backward()
    assert (owned(model.weight, model.weight.main_grad) == 1.015625).all()
    assert setup == "sharded" or model.weight.grad.tolist() == [1.015625] * 3


class Tables(Stack):
    def __init__(self):
        super().__init__(depth=2)
        self.tables = nn.ModuleList(nn.Embedding(5, WIDTH, sparse=True) for _ in range(4))


@on_ranks(1, 2, 3)
def test_15_sparse_embeddings(rank, setup):
    def program(model, step):
        indices = torch.tensor([step, 4, 4, step, rank.index], device=rank.device)
        # Gradients that are small integers add up exactly in any order.
        weights = rank.randn(5, WIDTH, seed=step).round()
        embedded = model.module.tables[rank.index](indices)
        ((embedded * weights).sum() + loss_of(model(batch(rank, step)))).backward()

    Twins(rank, Tables(), setup).train(program)


@on_ranks(2, 3)
@pytest.mark.parametrize("input_needs_grad", [False, True])
def test_16_one_forward_touches_no_parameter(rank, setup, input_needs_grad):
    def program(model, step):
        idle = rank.index == 1 and step == 1
        x = batch(rank, step).requires_grad_(input_needs_grad)
        loss = loss_of(model(x, [] if idle else None))
        if isinstance(model, nn.parallel.DistributedDataParallel) or loss.requires_grad:
            loss.backward()

    Twins(rank, Stack(), setup).train(program)


@on_ranks(2, 3)
@pytest.mark.parametrize("groups", ["shared", "separate"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_two_towers_in_opposite_orders(rank, setup, groups, reentrant):
    second = {"process_group": dist.new_group()} if groups == "separate" else {}
    towers = [
        Twins(rank, Stack(), setup),
        Twins(rank, Stack(), "plain" if second else setup, **second),
    ]
    for step in range(4):
        for models in ([t.wrapped for t in towers], [t.plain for t in towers]):
            x = batch(rank, step)
            for model in models[:: -1 if rank.index % 2 else 1]:
                x = model(x, reentrant=reentrant)
            loss_of(x).backward()
        for tower in towers:
            tower.check()
            tower.zero()


@on_ranks(2, 3)
def test_a_collective_inside_backward_with_different_unused_layers(rank, setup):
    def all_reduce():
        # As large as a bucket, so that a mix-up would go unnoticed by the back end.
        ones = torch.ones(128 * rank.world, device=rank.device)
        dist.all_reduce(ones)
        assert (ones == rank.world).all()

    def program(model, step):
        first, second = ([0], [1, 2, 3, 4, 5]) if rank.index % 2 else ([0, 1, 2, 3, 4], [5])
        x = in_backward(model(batch(rank, step), first), all_reduce)
        loss_of(model(x, second[step % 2 :])).backward()

    Twins(rank, Stack(), setup).train(program)


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_zeroing_through_data_with_16_bit_weights(rank, setup, dtype):
    def program(model, step):
        loss_of(model(batch(rank, step))).backward()

    Twins(rank, Stack(dtype=dtype), setup).train(program, zeroing="data")


@on_ranks(2, 3)
def test_an_input_gradient_on_rank_0_alone(rank, setup):
    def program(model, step):
        if rank.index == 0:
            x = batch(rank, 7)
            torch.autograd.grad(loss_of(model(x)), x)
            loss_of(model(x)).backward(inputs=[x])
        with model.no_sync():
            loss_of(model(batch(rank, 8))).backward()
        loss_of(model(batch(rank, step))).backward()

    reports = Twins(rank, Stack(), setup).train(program)
    assert reports[-1].syncs == 4
