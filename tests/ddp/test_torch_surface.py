"""What else programs written for torch's DistributedDataParallel rely on."""

import copy
import gc
import inspect
import io
import weakref

import pytest
import torch
from support.oracle import (
    WIDTH,
    Stack,
    Twins,
    batch,
    collectives_of,
    in_backward,
    loss_of,
    normal_step,
    wrap,
)
from support.ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.multiprocessing.reductions import StorageWeakRef

import gradbuf

TorchDDP = nn.parallel.DistributedDataParallel


def test_takes_torchs_arguments_in_torchs_order():
    theirs = list(inspect.signature(TorchDDP).parameters)
    assert (
        list(inspect.signature(gradbuf.DistributedDataParallel).parameters)[: len(theirs)] == theirs
    )
    assert issubclass(gradbuf.DistributedDataParallel, TorchDDP)


@on_ranks(2)
@pytest.mark.cpu_only
def test_every_public_attribute_of_torchs_exists(rank):
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    options = {"device_mesh": mesh, "skip_all_reduce_unused_params": True}
    theirs, ours = (
        kind(nn.BatchNorm1d(4), **options) for kind in (TorchDDP, gradbuf.DistributedDataParallel)
    )
    for name in (name for name in vars(theirs) if not name.startswith("_")):
        found, expected = getattr(ours, name), getattr(theirs, name)
        if name.endswith("module_buffers") or name == "modules_buffers":
            torch.testing.assert_close(found, expected)
        elif name not in ("logger", "reducer"):
            assert found == expected, name
    assert ours.will_sync_module_buffers() == theirs.will_sync_module_buffers()
    ours.module.logger = "the module's"
    assert ours.logger == "the module's"
    with pytest.raises(AttributeError, match="gradbuf's DistributedDataParallel has no attr"):
        _ = ours._comm_hooks


@on_ranks(1)
@pytest.mark.cpu_only
def test_what_torch_refuses_with_a_runtime_error_is_one(rank):
    mesh = torch.distributed.device_mesh.init_device_mesh
    for module, options in [
        (nn.ReLU(), {}),
        (nn.LazyLinear(2), {}),
        (Stack(), {"device_mesh": mesh("cpu", (1, 1))}),
        (
            Stack(),
            {"device_mesh": mesh("cpu", (1,)), "process_group": torch.distributed.group.WORLD},
        ),
    ]:
        for kind in (TorchDDP, gradbuf.DistributedDataParallel):
            with pytest.raises(RuntimeError):
                kind(module, **options)


@on_ranks(2)
def test_arguments_that_are_unnecessary_change_nothing(rank):
    module = Stack()
    twins = Twins(
        rank,
        module,
        find_unused_parameters=True,
        check_reduction=True,
        gradient_as_bucket_view=True,
        static_graph=True,
        delay_all_reduce_named_params=[("layers.0.bias", module.layers[0].bias)],
        param_to_hook_all_reduce=module.layers[0].bias,
        skip_all_reduce_unused_params=True,
        batched_grad_copy=True,
    )
    twins.wrapped.require_manual_backward_finalization = True

    def program(model, step):
        loss_of(model(batch(rank, step), [step, 4 + rank.index])).backward()
        if getattr(model, "should_finalize_after_backward", False):
            model.finalize_backward()

    twins.train(program)


@on_ranks(1)
def test_attributes_fall_through_to_the_module(rank):
    model = wrap(Stack().to(rank.device))
    assert model.layers is model.module.layers
    assert model.apply_layer == model.module.apply_layer
    with pytest.raises(AttributeError, match="nothing_like_this"):
        _ = model.nothing_like_this
    with pytest.raises(NotImplementedError, match="_register_fused_optim"):
        model._register_fused_optim(torch.optim.SGD)


@on_ranks(1)
def test_no_sync_ends_with_an_exception(rank):
    model = wrap(Stack().to(rank.device))
    with pytest.raises(KeyError), model.no_sync():
        assert not model.require_backward_grad_sync
        raise KeyError
    loss_of(model(batch(rank))).backward()
    assert model.report().syncs == 1


@on_ranks(2)
def test_state_dicts_are_those_of_torch_ddp(rank):
    module = nn.Sequential(Stack(), nn.BatchNorm1d(WIDTH)).to(rank.device)
    theirs, ours = TorchDDP(copy.deepcopy(module)), wrap(module)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    weights, moments = get_state_dict(ours, torch.optim.AdamW(ours.parameters()))
    assert list(weights) == list(module.state_dict())
    assert list(moments["state"]) == [name for name, _ in module.named_parameters()]


@on_ranks(2)
@pytest.mark.parametrize("way", ["names", "tensors", "torch's"])
def test_ignored_parameters_and_buffers_stay_local(rank, way):
    module = nn.Linear(1, 1).to(rank.device)
    module.register_buffer("own", rank.randn(1 + rank.index))
    nn.init.constant_(module.weight, rank.index)
    ignored = [module.weight, module.own] if way == "tensors" else ["weight", "own"]
    if way == "torch's":
        TorchDDP._set_params_and_buffers_to_ignore_for_model(module, ignored)
        ignored = []
    model = wrap(module, ignored_params=ignored)
    (model(torch.ones(1, device=rank.device)) * (1 + rank.index)).backward()
    assert module.weight.item() == rank.index and not hasattr(module.weight, "main_grad")
    assert (module.weight.grad.item(), module.bias.grad.item()) == (1 + rank.index, 1.5)


@pytest.mark.accelerator
@on_ranks(1)
def test_inputs_are_moved_to_device_ids(rank):
    model = wrap(Stack().to(rank.device), device_ids=[rank.device.index])
    assert model(x=torch.ones(1, WIDTH)).device == rank.device


@pytest.mark.cpu_only
@on_ranks(1)
def test_inputs_are_moved_to_the_wrappers_device(rank):
    model = wrap(nn.Linear(1, 1))
    model.module.forward = lambda *inputs, **named: (
        inputs[0][0].device.type,
        named["y"].device.type,
    )
    # The only other device that a machine without a GPU has.
    model.device_type, model.device_ids = "meta", [0]
    model.use_side_stream_for_tensor_copies = False
    assert model([torch.ones(1)], y=torch.ones(1)) == ("meta", "meta")


@pytest.mark.cuda
@on_ranks(2)
def test_sync_batch_norm_with_different_unused_layers(rank):
    class Net(Stack):
        def forward(self, x, first, second):
            return super().forward(self.norm(super().forward(x, first)), second)

    module = Net()
    module.norm = nn.SyncBatchNorm(WIDTH)
    routes = ([0], [3, 4, 5]) if rank.index else ([0, 1, 2], [5])
    Twins(rank, module).train(
        lambda model, step: loss_of(model(batch(rank, step), *routes)).backward()
    )


def pickled(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return file.getvalue()


@on_ranks(2)
@pytest.mark.parametrize("way", ["deepcopy", "pickle"])
def test_a_copy_is_inert_until_it_is_trained(rank, way):
    def duplicate():
        if way == "deepcopy":
            return copy.deepcopy(model)
        return torch.load(io.BytesIO(pickled(model)), weights_only=False)

    twins = Twins(rank, Stack())
    model = twins.wrapped
    twins.train(normal_step(rank), steps=1)
    if rank.index == 0:
        alone = duplicate()
        with torch.no_grad():
            assert torch.equal(alone(batch(rank)), model(batch(rank)))
        loss_of(alone.module(batch(rank))).backward()
        assert not any(vars(param) for param in alone.parameters())
    twins.train(normal_step(rank), steps=1)

    twins.wrapped = duplicate()
    twins.train(normal_step(rank), steps=2)
    assert (model.report().syncs, twins.wrapped.report().syncs) == (2, 2)


@on_ranks(1)
def test_no_file_holds_the_buffer(rank):
    module = nn.Linear(512, 512, dtype=torch.bfloat16).to(rank.device)
    module.weight.note = "kept"
    bare = len(pickled(module))
    model = wrap(module, fp32_grads=True)
    model(rank.randn(512, dtype=torch.bfloat16)).sum().backward()
    for thing in (model, module, list(model.parameters()), model.state_dict(keep_vars=True)):
        assert len(pickled(thing)) < bare + 10_000
    assert vars(torch.load(io.BytesIO(pickled(module.weight)))) == {"note": "kept"}


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_deleting_the_wrapper_frees_the_buffer_and_removes_the_hooks(rank, dtype):
    module = nn.Linear(1, 1, bias=False, dtype=dtype).to(rank.device)
    x = torch.full((1,), 2.0 * rank.index, dtype=dtype, device=rank.device)
    model = wrap(module, fp32_grads=True)
    model(x).backward()
    buffer = StorageWeakRef(module.weight.main_grad.untyped_storage())
    earlier_graph = module(x)
    gc.disable()
    try:
        del model
    finally:
        gc.enable()
    # A back end's own thread may hold its last work a moment longer.
    torch.distributed.barrier()
    assert buffer.expired()
    assert not vars(module.weight) and module.weight.grad_dtype == dtype
    earlier_graph.backward()
    assert module.weight.grad.dtype == dtype and module.weight.grad.item() == 1 + 2 * rank.index


@on_ranks(1)
def test_a_module_that_refers_to_its_wrapper_is_collected(rank):
    module = Stack().to(rank.device)
    module.owner = [wrap(module)]
    alive = weakref.ref(module.layers[0].weight.main_grad)
    del module
    gc.collect()
    assert alive() is None


@on_ranks(2)
def test_a_wrapper_is_deleted_in_the_middle_of_another_ones_backward(rank):
    spare = [wrap(Stack().to(rank.device))]
    twins = Twins(rank, Stack())
    twins.train(
        lambda model, step: loss_of(model(in_backward(batch(rank), spare.clear))).backward()
    )
    assert twins.wrapped.report().collectives == 8


@on_ranks(1)
def test_a_wrapper_that_is_gone_before_its_backward_raises(rank):
    module = Stack().to(rank.device)
    loss = loss_of(wrap(module)(batch(rank)))
    with pytest.raises(RuntimeError, match="Keep a reference to the wrapper"):
        loss.backward()


@on_ranks(2)
def test_wrapping_again_replaces_the_earlier_wrapper(rank):
    module = Stack().to(rank.device)
    earlier = wrap(module)
    module.layers[5] = nn.Linear(WIDTH, WIDTH)
    twins = Twins(rank, module)
    with pytest.raises(RuntimeError, match="wrapped again"):
        earlier.finish_grad_sync()
    del earlier
    twins.train(normal_step(rank))


@on_ranks(2)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_redundancy_optimizer(rank, set_to_none):
    module = Stack().to(rank.device)
    theirs, ours = TorchDDP(copy.deepcopy(module)), wrap(module)
    for model in (theirs, ours):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        for step in range(4):
            loss_of(model(batch(rank, step))).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert torch.equal(mine, other)


class Chain(nn.Sequential):
    # The compiler passes over the frames of torch's own modules.
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


@on_ranks(2)
@pytest.mark.parametrize("scope", ["wrapper", "module", "blocks"])
def test_torch_compile_keeps_the_overlap(rank, scope):
    torch._dynamo.reset()
    width = 600
    blocks = [Chain(nn.Linear(width, width), nn.Tanh()) for _ in range(4)]
    module = Chain(*blocks).to(rank.device)
    plain = copy.deepcopy(module)
    if scope == "blocks":
        for block in module:
            block.compile(backend="aot_eager")
    model = wrap(
        torch.compile(module, backend="aot_eager") if scope == "module" else module,
        "late",
        bucket_cap_mb=1.5,
    )
    call = torch.compile(model, backend="aot_eager") if scope == "wrapper" else model
    sent = []
    for step in range(2):
        x = rank.randn(2, width, seed=step).requires_grad_()
        before = collectives_of(model)
        x.register_hook(lambda grad, before=before: sent.append(collectives_of(model) - before))
        output = call(x)
        # One compiled graph would hand over all its gradients at once, after the input's.
        loss_of(output).backward()
        loss_of(plain(x.detach())).backward()
    assert "Compiled" in output.grad_fn.name()
    assert sent[-1] >= 2
    for param, twin in zip(module.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(param.grad, sum(rank.gather(twin.grad)) / 2)


@pytest.mark.cpu_only
@on_ranks(2)
def test_a_compiled_wrapper_never_recompiles(rank):
    torch.compiler.reset()
    twins = Twins(rank, Stack(2))
    compiled = torch.compile(twins.wrapped, backend="aot_eager")

    def program(model, step):
        loss_of((compiled if model is twins.wrapped else model)(batch(rank, step))).backward()

    twins.train(program, steps=1)
    with torch.compiler.set_stance("fail_on_recompile"):
        twins.train(program, steps=2)
