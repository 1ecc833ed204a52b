"""The wrapper for Megatron Core, against Core's own under its schedules and optimizers."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.main_grad_only import MainGradTwins
from support.oracle import Stack, batch, loss_of, normal_step
from support.ranks import on_ranks
from torch import nn

from gradbuf._comm import CommContext
from gradbuf._comm.nodes import Placement
from gradbuf._engine import registry

POOL = "megatron"
pytestmark = [pytest.mark.cpu_only, pytest.mark.heavy]

OVERLAP = {"overlap_grad_reduce": True}
SHARDED = OVERLAP | {"use_distributed_optimizer": True}
GATHER = SHARDED | {"overlap_param_gather": True}
PER_TOKEN = {"calculate_per_token_loss": True}
FUSED = {"gradient_accumulation_fusion": True}
RECOMPUTED = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
EXPERTS = {
    "num_moe_experts": 4,
    "expert_model_parallel_size": 2,
    "moe_ffn_hidden_size": 32,
    # The other dispatchers need CUDA streams.
    "moe_token_dispatcher_type": "allgather",
    "add_bias_linear": False,
}
TENSOR, PIPELINE = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
INTERLEAVED = PIPELINE | {"num_layers": 4, "virtual_pipeline_model_parallel_size": 2}


def gpt():
    from support import megatron_gpt

    return megatron_gpt


def wrap(module, config=None, wrapper=None, **options):
    gpt().split_world()
    wrapper = wrapper or gpt().DistributedDataParallel
    return wrapper(gpt().model_config(**config or {}), gpt().ddp_config(**options), module)


def drop_earlier_wrappers():
    """While one lives, buckets wait for the message that says which take part."""
    for engine in registry.live():
        engine.group.close()


def assert_trains_exactly_as_core(recipe, **options):
    """A sum of two has one order and halving is exact, so not a bit may differ."""
    (run, ours, weights), (_, theirs, their_weights) = gpt().both(gpt().Recipe(**recipe), **options)
    assert torch.equal(ours, theirs), (ours, theirs)
    assert torch.equal(weights, their_weights)
    assert (ours[:, -1] > 0).any(), "every step overflowed"
    replicas = [torch.empty_like(weights) for _ in range(run.chunks[0].dp_cp_group.size())]
    dist.all_gather(replicas, weights, group=run.chunks[0].dp_cp_group)
    assert run.config.num_moe_experts or all(torch.equal(weights, other) for other in replicas)
    return run, ours


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ddp", [OVERLAP, SHARDED], ids=["plain", "sharded"])
def test_the_gpt_has_the_same_losses(rank, dtype, ddp):
    drop_earlier_wrappers()
    run, results = assert_trains_exactly_as_core({"dtype": dtype, "ddp": ddp})
    assert results[-1, 0] < results[0, 0] - 0.3
    report = run.chunks[0].report()
    assert report.syncs == 4 and sum(bucket.left_early for bucket in report.buckets) > 3


OPTIONS = {
    "no overlap": {},
    "sharded, no overlap": {"ddp": {"use_distributed_optimizer": True}},
    "overlapped gather": {"ddp": GATHER, "dtype": torch.bfloat16},
    "gather in the step": {
        "ddp": GATHER,
        "optimizer": {"overlap_param_gather_with_optimizer_step": True},
        "model": INTERLEAVED,
    },
    "per token": {"ddp": OVERLAP, "model": PER_TOKEN},
    "per token, sharded": {"ddp": GATHER, "model": PER_TOKEN},
    "recomputed": {"ddp": GATHER, "model": RECOMPUTED},
    "fused": {"ddp": OVERLAP, "model": FUSED, "dtype": torch.bfloat16},
    "fused and recomputed": {"ddp": GATHER, "model": FUSED | RECOMPUTED},
    "experts": {"ddp": GATHER, "model": EXPERTS | FUSED},
    "overflows": {
        "ddp": GATHER | {"check_for_nan_in_grad": False},
        "dtype": torch.float16,
        "optimizer": {"initial_loss_scale": 2.0**19, "hysteresis": 1},
    },
}


@on_ranks(2)
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_trains_as_under_core(rank, name):
    _, results = assert_trains_exactly_as_core(OPTIONS[name], steps=6 if name == "overflows" else 3)
    assert (results[0, -1] < 0) == (name == "overflows")


@on_ranks(2)
@pytest.mark.parametrize(
    ("model", "launched"),
    [(RECOMPUTED, [3, 6, 7, 9]), (EXPERTS, [3, 4, 5, 5])],
    ids=["recomputed", "experts"],
)
def test_with_one_queue_the_gpt_gathers_in_stages(rank, model, launched):
    """`launched`: after each layer's attention and MLP. Each matrix is a bucket."""
    drop_earlier_wrappers()
    recipe = gpt().Recipe(ddp=GATHER | {"bucket_size": 1000}, model=model, microbatches=1)
    theirs = gpt().Run(gpt().CoreWrapper, recipe)
    comm = CommContext.of(theirs.chunks[0].dp_cp_group, rank.device)
    with mock.patch.object(comm, "one_queue", True):
        run = gpt().Run(gpt().DistributedDataParallel, recipe)
    gathers, seen = run.chunks[0]._gathers, []
    for layer in run.chunks[0].module.decoder.layers:
        for part in (layer.self_attention.core_attention, layer.mlp):
            part.register_forward_hook(lambda *_: seen.append(len(gathers.launches.transfers)))
    assert run.step(0) == theirs.step(0)
    seen.clear()
    assert run.step(1) == theirs.step(1)
    assert seen[:4] == launched
    assert torch.equal(run.weights(), theirs.weights())


SPLITS = {
    "tensor": {"ddp": GATHER, "model": TENSOR},
    "pipeline": {"ddp": GATHER, "model": PIPELINE | PER_TOKEN, "microbatches": 3},
    "pipeline, aligned": {"ddp": SHARDED, "model": PIPELINE | FUSED, "align": True},
    "interleaved": {
        "ddp": GATHER | {"align_param_gather": True},
        "model": INTERLEAVED,
        "align": True,
        "microbatches": 4,
    },
    "tensor and pipeline": {"ddp": OVERLAP, "model": TENSOR | PIPELINE},
}


@on_ranks(4)
@pytest.mark.parametrize("name", SPLITS)
def test_a_split_model_trains_as_under_core(rank, name):
    assert_trains_exactly_as_core(SPLITS[name], steps=3)


def assert_same_gradients(recipe, tolerance, theirs=None):
    """For one step, relative to the norm, where the two wrappers round differently."""
    gradients = []
    for wrapper, changes in ((gpt().DistributedDataParallel, {}), (gpt().CoreWrapper, theirs)):
        run = gpt().Run(wrapper, gpt().Recipe(**recipe | (changes or {})))
        run.forward_backward(0)
        run.chunks[0].zero_grad_buffer()
        run.forward_backward(1)
        gradients.append(torch.cat([p.main_grad.flatten() for p in run.chunks[0].parameters()]))
    assert (gradients[0] - gradients[1]).norm() <= tolerance * gradients[1].norm()


@on_ranks(4)
@pytest.mark.parametrize("model", [EXPERTS, EXPERTS | PER_TOKEN], ids=["mean", "per token"])
def test_experts_with_replicas(rank, model):
    # Sums of four, in another order.
    assert_same_gradients({"ddp": OVERLAP, "model": model}, 2**-22)


@on_ranks(2)
@pytest.mark.parametrize("model", [FUSED, PER_TOKEN], ids=["fused", "per token"])
def test_a_loop_that_never_enters_no_sync(rank, model):
    # Each microbatch is reduced, so the additions have another order.
    recipe = {"ddp": OVERLAP, "model": model, "no_sync": False}
    assert_same_gradients(recipe, 2**-22, theirs={"no_sync": True})


@on_ranks(2)
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.bfloat16, 2**-8), (torch.float16, 2**-11)])
def test_16_bits_travel_without_grad_reduce_in_fp32(rank, dtype, rounding):
    recipe = {"ddp": OVERLAP | {"grad_reduce_in_fp32": False}, "dtype": dtype}
    assert_same_gradients(recipe, 2 * rounding, theirs={"ddp": OVERLAP})
    model = wrap(Stack(dtype=dtype), grad_reduce_in_fp32=False)
    normal_step(rank)(model, 0)
    model.finish_grad_sync()
    assert all(torch.equal(p.main_grad.to(dtype).float(), p.main_grad) for p in model.parameters())


@on_ranks(2)
def test_fp32_travels_where_16_bits_would_send_no_less(rank):
    uneven = Placement.of(8 * "a" + 7 * "b")
    with mock.patch("gradbuf._comm.CommContext.placement", lambda _: uneven):
        model = wrap(Stack(dtype=torch.bfloat16), grad_reduce_in_fp32=False)
    normal_step(rank)(model, 0)
    model.finish_grad_sync()
    assert any((p.main_grad.bfloat16().float() != p.main_grad).any() for p in model.parameters())


def train_skipping_layers(wrapper, ddp, offset):
    drop_earlier_wrappers()
    run = gpt().Run(wrapper, gpt().Recipe(ddp=ddp))
    results = []
    for step in range(4):
        layer = run.chunks[0].module.decoder.layers[(step + offset) % 2]
        with mock.patch.object(layer, "forward", lambda hidden_states, **_: (hidden_states, None)):
            results.append(run.step(step))
    if wrapper is not gpt().CoreWrapper:
        assert all(bucket.left_early for bucket in run.chunks[0].report().buckets)
    return results, run.weights()


@on_ranks(2)
@pytest.mark.parametrize("sharded", [False, True])
def test_layers_go_unused_by_turns_where_cores_wrapper_asserts(rank, sharded):
    ours, core = gpt().DistributedDataParallel, gpt().CoreWrapper
    with pytest.raises(AssertionError):
        train_skipping_layers(core, OVERLAP, 0)
    # One bucket, as Core has without overlap, so that the shards' norms add up alike.
    ddp = GATHER | {"bucket_size": 10**9} if sharded else OVERLAP
    for offset in (0, rank.index):
        results, weights = train_skipping_layers(ours, ddp, offset)
        expected = train_skipping_layers(core, {"use_distributed_optimizer": sharded}, offset)
        assert results == expected[0] and torch.equal(weights, expected[1])


@on_ranks(2)
@pytest.mark.parametrize("ddp", [OVERLAP, GATHER], ids=["plain", "sharded"])
def test_ranks_take_their_own_routes_or_none(rank, ddp):
    def program(model, step):
        if (step, rank.index) != (2, 1):
            route = [0, 1 + (step + rank.index) % 4, 5][:: 1 - 2 * rank.index]
            loss_of(model(batch(rank, step), route, reentrant=step % 2 == 1)).backward()

    wrapper = lambda module: wrap(module, **ddp, bucket_size=72)  # noqa: E731
    MainGradTwins(rank, Stack(), wrapper=wrapper).train(program, steps=6)


def odd_model():
    sizes = [(70, torch.float32), (3, torch.bfloat16), (129, torch.float32), (300, torch.bfloat16)]
    params = [nn.Parameter(torch.randn(n).to(dtype)) for n, dtype in sizes * 3]
    params[4].shared_embedding = params[11].shared_embedding = True
    params[5].allreduce = params[6].allreduce = False
    params[7].requires_grad_(False)
    return nn.ParameterList(params)


def layout_of(model):
    names = {param: name for name, param in model.module.named_parameters()}
    return [
        (
            (buffer.param_dtype, buffer.grad_dtype, buffer.numel, buffer.numel_unpadded),
            [names[param] for param in buffer.params],
            [(names[param], place) for param, place in buffer.param_index_map.items()],
            [(b.offset, b.numel_unpadded, b.grad_data.numel()) for b in buffer.buckets],
        )
        for buffers in (model.buffers, model.expert_parallel_buffers)
        for buffer in buffers
    ]


@on_ranks(2)
@pytest.mark.parametrize("bucket_size", [1, 200, None])
@pytest.mark.parametrize("other", ["pad_buckets_for_high_nccl_busbw", "grad_reduce_in_fp32"])
def test_the_sharded_layout_is_cores(rank, bucket_size, other):
    options = SHARDED | {"bucket_size": bucket_size, other: other.startswith("pad")}
    module = odd_model()
    before = copy.deepcopy(module.state_dict())
    theirs = wrap(copy.deepcopy(module), wrapper=gpt().CoreWrapper, **options)
    ours = wrap(module, **options)
    assert layout_of(ours) == layout_of(wrap(odd_model(), wrapper=gpt().CoreWrapper, **options))
    assert all(map(torch.equal, before.values(), ours.state_dict().values()))
    if given := getattr(theirs, "full_param_layout", None):
        expected = layout_of(theirs)
        again = type(ours)(
            ours.config, gpt().ddp_config(**SHARDED), theirs.module, False, None, given
        )
        assert [entry[1:] for entry in layout_of(again)] == [entry[1:] for entry in expected]


@on_ranks(2)
def test_a_checkpoint_of_cores_wrapper_resumes_exactly(rank, tmp_path):
    recipe = gpt().Recipe(torch.bfloat16, GATHER)
    first = gpt().Run(gpt().CoreWrapper, recipe)
    first.train(2)
    first.weights()
    saved = copy.deepcopy([first.chunks[0].state_dict(), first.optimizer.state_dict()])
    first.optimizer.save_parameter_state(str(tmp_path / "state"))
    second = gpt().Run(gpt().DistributedDataParallel, recipe)
    second.chunks[0].load_state_dict(saved[0])
    second.optimizer.load_state_dict(saved[1])
    # Core's loader trips over the step count in the state of torch's Adam.
    states = list(second.optimizer.optimizer.state.values())
    steps = [state.pop("step", None) for state in states]
    second.optimizer.load_parameter_state(str(tmp_path / "state"))
    for state, step in zip(states, steps, strict=True):
        state["step"] = step.clone()
    assert torch.equal(second.train(2, first=2), first.train(2, first=2))
    assert torch.equal(second.weights(), first.weights())


@on_ranks(2)
def test_no_forward_sees_stale_weights(rank):
    def train(ddp):
        run = gpt().Run(gpt().DistributedDataParallel, gpt().Recipe(ddp=ddp))
        model, seen = run.chunks[0], []
        for step in range(6):
            # The stock loop does this around its first step and each evaluation.
            if step == 0:
                model.disable_forward_pre_hook(param_sync=False)
            model.zero_grad_buffer()
            seen += run.forward_backward(step)
            with torch.no_grad():
                if step == 1:
                    seen += run.forward_backward(9, forward_only=True)
                if step == 4:
                    model.start_param_sync(force_sync=True)
                run.optimizer.step()
                if step == 2:
                    run.chunks = [model.module]
                    seen += run.forward_backward(9, forward_only=True)
                    run.chunks = [model]
                if step == 3:
                    model.disable_forward_pre_hook()
                    rank.assert_same_everywhere(model.parameters())
            model.enable_forward_pre_hook()
        return seen

    assert train(GATHER) == train(SHARDED)


def step_own_shards(rank, model, value):
    for bucket in model.buffers[0].buckets:
        bucket.param_data.view(2, -1)[rank.index].fill_(value)


@on_ranks(2)
def test_zeroing_between_forward_and_backward_starts_no_gather_in_backward(rank):
    model = wrap(Stack(), **GATHER, bucket_size=72)
    for step in range(3):
        loss = loss_of(model(batch(rank, step), range(6), reentrant=rank.index == 1))
        assert step == 0 or all((param == step / 64).all() for param in model.parameters())
        model.zero_grad_buffer()
        loss.backward()
        model.finish_grad_sync()
        step_own_shards(rank, model, (step + 1) / 64)


@on_ranks(2)
@pytest.mark.parametrize("after_forward", [False, True])
def test_an_abort_keeps_the_gathers_matched(rank, after_forward):
    model = wrap(Stack(), **GATHER, bucket_size=72)
    for step in range(4):
        fails = (step, rank.index) == (1, 1)
        if fails:
            with pytest.raises(RuntimeError, match="Begin each step with zero_grad_buffer"):
                model.abort_step()
        model.zero_grad_buffer()
        with pytest.warns(match="aborted") if step == 1 else contextlib.nullcontext():
            if after_forward or not fails:
                loss = loss_of(model(batch(rank, step)))
            if step > 1:
                assert all((p == [1, 3][step - 2] / 64).all() for p in model.parameters())
            if fails:
                model.abort_step()
            else:
                loss.backward()
                if not (model.step_aborted and after_forward):
                    model.finish_grad_sync()
        assert model.step_aborted == (step == 1)
        if step != 1:
            step_own_shards(rank, model, (step + 1) / 64)
        elif after_forward:
            with torch.no_grad():
                model(batch(rank))


@on_ranks(2)
def test_two_models_gather_in_one_order_whichever_runs_first(rank):
    models = [wrap(Stack(), **GATHER) for _ in range(2)]
    for number, model in enumerate(models):
        model.finish_grad_sync()
        step_own_shards(rank, model, number)
        model.zero_grad_buffer()
    for model in models[:: 1 - 2 * rank.index]:
        model(batch(rank))
    assert all((p == n).all() for n, model in enumerate(models) for p in model.parameters())


@on_ranks(2)
def test_force_all_reduce_and_offloading(rank):
    twins = MainGradTwins(rank, Stack(), wrapper=lambda module: wrap(module, **SHARDED))
    model = twins.wrapped
    size = model.buffers[0].buckets[0].grad_data.numel()
    model.offload_grad_buffers()
    assert (
        model.report().buffer_bytes == 0 and model.buffers[0].buckets[0].grad_data.numel() == size
    )
    model.restore_grad_buffers()
    twins.run(lambda m: normal_step(rank)(m, 0))
    model.finish_grad_sync(force_all_reduce=True)
    twins.check()
    rank.assert_same_everywhere(param.main_grad for param in model.parameters())


@on_ranks(2)
def test_a_nan_and_an_unfrozen_parameter_raise(rank):
    model = wrap(Stack(), **OVERLAP)
    loss_of(model(batch(rank) * (torch.nan if rank.index else 1))).backward()
    with pytest.raises(RuntimeError, match="NaN or Inf in the norm"):
        model.finish_grad_sync()
    module = Stack()
    module.layers[2].bias.requires_grad_(False)
    model = wrap(module, **SHARDED)
    normal_step(rank)(model.requires_grad_(), 0)
    with pytest.raises(RuntimeError, match=r"'layers\.2\.bias' was unfrozen after wrapping"):
        model.finish_grad_sync()


@on_ranks(2)
def test_unsupported_options_are_refused_by_name(rank):
    module = Stack()
    for name in ("use_megatron_fsdp", "fp8_param_gather", "nccl_ub", "overlap_param_gather"):
        with pytest.raises(ValueError, match=f"{name}=True is not supported"):
            wrap(module, grad_reduce_in_fp32=False, **{name: True})
    for name in ("defer_embedding_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad"):
        config = gpt().model_config()
        setattr(config, name, True)
        with pytest.raises(ValueError, match=f"{name}=True .* overlap"):
            gpt().DistributedDataParallel(config, gpt().ddp_config(**OVERLAP), module)
    delayed = Stack()
    delayed.layers[0].bias.skip_backward_post_hook = True
    with pytest.raises(ValueError, match=r"'layers\.0\.bias' has skip_backward_post_hook"):
        wrap(delayed, **OVERLAP)
    with pytest.raises((ValueError, RuntimeError), match="nccl_ub=True"):
        wrap(module, nccl_ub=rank.index == 1)
    assert not any(hasattr(param, "main_grad") for param in module.parameters())


@on_ranks(2)
def test_install_makes_cores_class_construct_gradbufs(rank):
    from gradbuf.integrations import megatron

    imported_earlier = gpt().distributed.DistributedDataParallel
    megatron.install()
    module = Stack()
    model = wrap(module, wrapper=imported_earlier)
    assert type(model) is megatron.DistributedDataParallel and isinstance(model, imported_earlier)
    assert type(wrap(Stack(), wrapper=gpt().CoreWrapper)) is gpt().CoreWrapper

    from megatron.core.utils import unwrap_model

    assert unwrap_model(model) is module


@on_ranks(2)
def test_the_example_learns(rank):
    gpt().split_world()
    from examples import with_megatron

    losses = with_megatron.main()
    assert losses[-1] < losses[0] / 4
