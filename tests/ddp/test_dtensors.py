"""A model with DTensor parameters trains as the unsplit one does under plain torch."""

import copy
import gc
from datetime import timedelta

import pytest
import torch
from support.placed_model import MODES, SETTINGS, TOKENS, WIDTH, Net, Twins, mesh_of, split, whole
from support.ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import gradbuf
from gradbuf import DistributedDataParallel
from gradbuf.optim import AdamW, MixedPrecisionOptimizer

pytestmark = pytest.mark.cpu_only


def twins(mode, **options):
    return Twins(mesh_of(dp=2, tp=2), mode, **options)


@on_ranks(4)
@pytest.mark.parametrize("mode", MODES)
def test_training_with_microbatches_and_unused_layers(rank, mode):
    run = twins(mode)
    for set_to_none, skipping in ((True, ()), (False, (0, 1)), (True, (1,))):
        with run.model.no_sync():
            run.backward(skipping)
        run.backward(skipping)
        if run.clips:
            norms = run.optimizer.grad_norms()
            for param, twin in run.pairs():
                wanted = torch.zeros(()) if twin.grad is None else twin.grad.norm()
                torch.testing.assert_close(norms[param], wanted)
        run.step(set_to_none)


@on_ranks(4)
def test_grad_is_a_dtensor_whose_edits_count(rank):
    run = twins("stock")
    edits = (
        lambda param: param.grad.mul_(3),
        lambda param: param.grad.data.zero_(),
        lambda param: setattr(param, "grad", param.grad * 2),
        lambda param: setattr(param, "grad", None),
    )
    for edit in edits:
        run.backward()
        run.assert_same_gradients()
        for param in (*run.model.parameters(), *run.twin.parameters()):
            edit(param)
    run.backward()
    kept, wanted = run.model.up.weight.grad, run.twin.up.weight.grad
    run.step()
    run.backward()
    run.assert_same_gradients()
    torch.testing.assert_close(whole(kept), wanted)


@on_ranks(4)
@pytest.mark.parametrize("mode", ["stock", "ours", "shard_grads"])
def test_tensor_ranks_may_add_up_assigned_gradients_in_any_order(rank, mode):
    """Zero-bubble schedules do, since they go through a set."""
    run = twins(mode)
    params = list(run.model.parameters())[:: -1 if rank.index % 2 else 1]
    for _ in range(2):
        for batches in torch.randn(2, 2, 2, TOKENS, WIDTH):
            run.twin(batches.flatten(0, 1)).square().mean().backward()
            loss = run.model(batches[run.data.get_local_rank()]).square().mean()
            for param, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
                param.grad = grad if param.grad is None else param.grad.add_(grad)
        run.step()


@on_ranks(4)
def test_an_assigned_partial_gradient_is_summed(rank):
    run = twins("stock")
    own = torch.full((WIDTH,), float(rank.index))
    run.model.norm.bias.grad = DTensor.from_local(own, run.mesh["tp"], [Partial()])
    run.twin.norm.bias.grad = torch.full((WIDTH,), (0 + 1 + 2 + 3) / 2)
    run.step()


@on_ranks(4)
def test_a_grad_that_is_zeroed_and_refilled_in_place_is_reduced(rank):
    run = twins("stock")
    run.backward()
    run.step(set_to_none=False)
    run.model(torch.randn(2, TOKENS, WIDTH))
    weight = run.model.up.weight
    weight.grad += torch.full_like(weight, run.data.get_local_rank())
    run.twin.up.weight.grad += 0.5
    run.step()


@on_ranks(4)
@pytest.mark.parametrize("mode", ["stock", "sharded", "shard_grads"])
def test_reentrant_checkpointing_and_unfreezing(rank, mode):
    run = twins(mode)
    for net in (run.model.module, run.twin):
        forward = net.strided.forward
        net.strided.forward = lambda x, f=forward: checkpoint(
            f, checkpoint(f, x, use_reentrant=True), use_reentrant=True
        )
        net.up.requires_grad_(False)
    run.train(1)
    for net in (run.model.module, run.twin):
        net.up.requires_grad_(True)
    run.train(2)


@on_ranks(4)
@pytest.mark.parametrize("mode", ["stock", "sharded", "shard_grads"])
def test_a_dtensor_that_was_frozen_when_wrapped(rank, mode):
    mesh, twin = mesh_of(dp=2, tp=2), Net()
    run = Twins(mesh, mode, twin)
    net = split(twin, mesh["tp"])
    for model in (net, twin):
        model.down.requires_grad_(False)
    run.model = DistributedDataParallel(net, device_mesh=mesh["dp"], **MODES[mode][0])
    run.optimizer = MODES[mode][1](net.parameters())
    run.train(1)
    for model in (net, twin):
        model.down.requires_grad_(True)
    run.train(2)


@on_ranks(4)
@pytest.mark.parametrize("mode", ["stock", "ours", "shard_grads"])
def test_bf16_microbatches_are_summed_in_fp32(rank, mode):
    mesh = mesh_of(dp=2, tp=2)
    weight = distribute_tensor(torch.zeros(5, dtype=torch.bfloat16), mesh["tp"], [Shard(0)])
    net = nn.ParameterList([weight])
    model = DistributedDataParallel(net, device_mesh=mesh["dp"], **MODES[mode][0])
    optimizer = MODES[mode][1](net.parameters())
    for factor in (256, *[0.5] * 8):
        (net[0].full_tensor() * factor).sum().backward()
    if mode == "stock":
        torch.testing.assert_close(whole(net[0].grad), torch.full((5,), 260).bfloat16())
    else:
        torch.testing.assert_close(optimizer.grad_norms()[net[0]], torch.full((5,), 260.0).norm())
    optimizer.step()
    torch.testing.assert_close(
        whole(net[0]),
        torch.full(
            (5,), -0.05 if mode == "stock" else -0.05 * 0.2 / (0.2 + 0.05 * 5**0.5)
        ).bfloat16(),
    )
    assert model.report().syncs >= 9


@on_ranks(4)
@pytest.mark.parametrize("mode", ["ours", "mixed sharded", "shard_grads"])
def test_an_overflow_in_one_shard_or_an_abort_skips_the_step_everywhere(rank, mode):
    run = twins(mode)
    run.train(1)
    x = torch.randn(2, TOKENS, WIDTH)
    factor = torch.inf if rank.index == 3 else 0
    (run.model(x).sum() + run.model.up.weight.to_local().sum() * factor).backward()
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        run.optimizer.step()
    assert run.optimizer.step_skipped
    run.optimizer.zero_grad()

    def fail(param):
        raise KeyError("in a hook")

    if run.data.get_local_rank() == 0:
        hook = run.model.norm.weight.register_post_accumulate_grad_hook(fail)
        with pytest.raises(KeyError, match="in a hook"):
            run.model(x).sum().backward()
        hook.remove()
        assert run.model.norm.weight.grad is None
    with pytest.warns(RuntimeWarning, match="aborted this step"):
        run.model.abort_step() if run.data.get_local_rank() == 0 else run.model(x).sum().backward()
    run.optimizer.step()
    assert run.optimizer.step_skipped
    run.assert_same_weights()
    run.train(1)


@on_ranks(4)
def test_a_wrapper_can_be_copied_released_and_dropped(rank):
    run = twins("ours")
    run.train(1)
    run.model.release_grad_buffer()
    run.backward()
    with pytest.raises(RuntimeError, match="would lose the gradient"):
        run.model.release_grad_buffer()
    assert run.model.report().cast_bytes == 0
    run.model = run.model.module
    gc.collect()
    run.assert_same_gradients()
    run.model.zero_grad()
    run.twin.zero_grad()
    run.model = copy.deepcopy(DistributedDataParallel(run.model, device_mesh=run.data))
    run.backward()
    run.assert_same_gradients()


@on_ranks(4)
def test_wrapping_again_leaves_nothing_behind(rank):
    mesh = mesh_of(dp=2, tp=2)
    net = split(Net().bfloat16(), mesh["tp"])
    for _ in range(2):
        model = DistributedDataParallel(net, device_mesh=mesh["dp"], fp32_grads=True)
        model(torch.randn(2, TOKENS, WIDTH).bfloat16()).sum().backward()
        assert net.up.weight.grad.dtype == torch.float32
    wanted = whole(net.up.weight.grad).bfloat16()
    del model
    gc.collect()
    assert net.up.weight.grad_dtype == torch.bfloat16 and not net.up.weight._backward_hooks
    torch.testing.assert_close(whole(net.up.weight.grad), wanted, rtol=0, atol=0)


@on_ranks(4)
def test_replicas_start_from_the_first_ones_shards_and_buffers(rank):
    mesh = mesh_of(dp=2, tp=2)
    net = nn.Module()
    shard = DTensor.from_local(torch.full((2,), float(rank.index)), mesh["tp"], [Shard(0)])
    net.weight, net.count = nn.Parameter(shard.clone()), nn.Buffer(shard.clone())
    model = DistributedDataParallel(net, device_mesh=mesh["dp"])
    assert whole(model.weight).tolist() == whole(model.count).tolist() == [0, 0, 1, 1]


@on_ranks(4)
def test_muon_is_refused_for_split_matrices_alone(rank):
    run = twins("stock")
    for kind in (torch.optim.Muon, torch.optim.Adafactor):
        with pytest.raises(ValueError, match=f"'up.weight'.* {kind.__name__} needs whole"):
            MixedPrecisionOptimizer(kind([run.model.up.weight]))
        with pytest.raises(ValueError, match=f"'up.weight'.* {kind.__name__} needs whole"):
            kind([run.model.up.weight]).step()

    def both(net):
        others = [param for param in net.parameters() if param is not net.plain.weight]
        return [torch.optim.Muon([net.plain.weight]), torch.optim.AdamW(others, **SETTINGS)]

    ours, stock = MixedPrecisionOptimizer(both(run.model), shard=True), both(run.twin)
    run.backward()
    for optimizer in (ours, *stock):
        optimizer.step()
    run.assert_same_weights()


@on_ranks(4)
def test_what_cannot_be_served_is_refused(rank):
    mesh = mesh_of(dp=2, tp=2)

    def wrap(on, placement, **options):
        param = DTensor.from_local(torch.ones(2), on, [placement] * on.ndim)
        return DistributedDataParallel(nn.ParameterDict({"odd": param}), **options)

    data = {"device_mesh": mesh["dp"]}
    for on, options in ((mesh["tp"], {}), (mesh["dp"], data), (mesh, data)):
        with pytest.raises(ValueError, match=r"'odd'.*data-parallel too"):
            wrap(on, Replicate(), **options)
    with pytest.raises(ValueError, match=r"'odd'.*Partial"):
        wrap(mesh["tp"], Partial(), **data)
    with pytest.raises(ValueError, match=r"'odd'.*not the tensor group"):
        wrap(mesh["tp"], Shard(0), parallel_groups=gradbuf.ParallelGroups(data=mesh["dp"]))
    with pytest.raises(ValueError, match=r"'odd'.*no main_grad"):
        wrap(mesh["tp"], Shard(0), direct_grad_params=["odd"], **data)

    model = wrap(mesh["tp"], Replicate(), **data)
    model.module["odd"].grad = torch.ones(2)
    with pytest.raises(RuntimeError, match=r"'odd'.*plain tensor"):
        model(torch.ones(2))
    model.zero_grad()
    with pytest.raises(RuntimeError, match=r"'odd'.*create_graph"), pytest.warns(UserWarning):
        model.module["odd"].square().sum().backward(create_graph=True)
    with pytest.warns(RuntimeWarning, match="aborted"):
        model.abort_step()

    model = wrap(mesh["tp"], Shard(0), shard_grads=True, **data)
    model.module["odd"].full_tensor().sum().backward()
    with pytest.raises(RuntimeError, match="SGD needs whole gradients"):
        torch.optim.SGD(model.parameters()).step()


@on_ranks(4)
def test_a_stage_without_dtensors_is_named(rank):
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("pp", "dp", "tp"))
    mesh.get_group("pp").set_timeout(timedelta(seconds=1))
    if mesh["pp"].get_local_rank() == 0:
        DistributedDataParallel(Net(), device_mesh=mesh["dp"])
    else:
        with pytest.raises(RuntimeError, match=r"rank [01].* must wrap a stage with DTensors"):
            DistributedDataParallel(split(Net(), mesh["tp"]), device_mesh=mesh["dp"])


@on_ranks(4)
def test_a_dimension_of_unknown_meaning_is_warned_of(rank):
    mesh = mesh_of(other=2, dp=1, tp=2)
    model = DistributedDataParallel(split(Net(), mesh["tp"]), device_mesh=mesh["dp"])
    with pytest.warns(RuntimeWarning, match="2 of the 4 ranks"):
        AdamW(model.parameters())


@on_ranks(4)
def test_a_pipeline_is_found_at_tensor_size_one(rank):
    mesh = mesh_of(pp=2, dp=2, tp=1)
    net = nn.ParameterList([distribute_tensor(torch.ones(4), mesh["tp"], [Shard(0)])])
    model = DistributedDataParallel(net, device_mesh=mesh["dp"])
    optimizer = AdamW(model.parameters())
    (net[0].full_tensor().sum() * (1 + mesh["pp"].get_local_rank())).backward()
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, torch.tensor(4 + 16.0).sqrt())


@on_ranks(4)
def test_an_abort_warns_that_torchs_optimizers_do_not_pass_it_on(rank):
    with pytest.warns(RuntimeWarning, match="call abort_step\\(\\) there too"):
        twins("stock").model.abort_step()
