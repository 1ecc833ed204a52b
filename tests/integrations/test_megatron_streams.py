"""The wrapper for Megatron Core on an accelerator: its side stream, and its one hardware queue."""

import contextlib
import inspect
import types

import pytest
import simulator
import torch
import torch.distributed as dist
from support.main_grad_only import MainGradTwins
from support.oracle import WIDTH, Stack, batch, loss_of
from support.ranks import on_ranks
from torch import nn

POOL = "megatron"
ENVIRONMENT = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
pytestmark = [pytest.mark.sim, pytest.mark.heavy]


def config_and_groups(stages=1, data=None, experts=None):
    from megatron.core import process_groups_config, transformer

    data, alone = data or dist.group.WORLD, types.SimpleNamespace(rank=lambda: 0, size=lambda: 1)
    pipeline = types.SimpleNamespace(rank=lambda: 0, size=lambda: stages)
    groups = process_groups_config.ProcessGroupCollection(
        dp=data, dp_cp=data, expt_dp=experts or data, tp=alone, pp=pipeline, ep=alone
    )
    return transformer.TransformerConfig(num_layers=1, num_attention_heads=1), groups


def core_wrapper(module, stages=1, data=None, experts=None, **options):
    from megatron.core import distributed

    from gradbuf.integrations import megatron

    config, groups = config_and_groups(stages, data, experts)
    ddp_config = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True, **options)
    return megatron.DistributedDataParallel(config, ddp_config, module, pg_collection=groups)


@on_ranks(2)
def test_only_finish_grad_sync_waits_for_what_start_grad_sync_began(rank):
    twins = MainGradTwins(rank, Stack(), wrapper=core_wrapper)
    model, x = twins.wrapped, batch(rank)
    main_grad = model.module.layers[0].weight.main_grad
    for too_early in (False, True):
        twins.zero("buffer")
        twins.run(lambda one: loss_of(one(x)).backward())
        # On a stream that gradbuf has not seen, as a pipeline's embedding may be written.
        side = torch.Stream(rank.device)
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            main_grad.mul_(1)
            model.start_grad_sync()
            if too_early:
                main_grad.clone()
                assert {hazard.kind for hazard in simulator.take_hazards()} == {"race"}
                torch.accelerator.synchronize()
            model.finish_grad_sync()
            main_grad.clone()
        torch.accelerator.synchronize()
        twins.check()
        simulator.assert_no_hazard()


@on_ranks(2)
def test_the_side_stream_is_awaited_when_there_is_nothing_left_to_finish(rank):
    model = core_wrapper(Stack().to(rank.device))
    loss_of(model(batch(rank))).backward()
    model.start_grad_sync()
    model.finish_grad_sync()
    rank.assert_same_everywhere([param.main_grad.clone() for param in model.parameters()])


@on_ranks(2)
def test_the_side_stream_is_awaited_when_the_finish_meets_another_chunks_abort(rank):
    """Only this chunk has experts, so no collective of the other's comes after their reduction."""
    expert = nn.Linear(WIDTH, WIDTH, bias=False).to(rank.device)
    expert.weight.allreduce = False
    module = nn.Sequential(expert, Stack(1).to(rank.device))
    model = core_wrapper(module, experts=dist.new_subgroups(1)[0])
    other = core_wrapper(Stack(1).to(rank.device))
    expert.weight.sum().backward()
    model.start_grad_sync()
    with pytest.warns(match="aborted"):
        other.abort_step() if rank.index else model.finish_grad_sync()
    if rank.index == 0:
        assert (expert.weight.main_grad == 0.5).all()


@on_ranks(2)
def test_a_pipeline_stage_waits_for_its_reduction_only_in_finish_grad_sync(rank):
    twins = MainGradTwins(
        rank, Stack(), wrapper=lambda module: core_wrapper(module, 2, overlap_grad_reduce=True)
    )
    model, x = twins.wrapped, batch(rank)
    main_grad = model.module.layers[0].weight.main_grad
    for finalized, too_early in ((None, True), (print, False), (print, True), (print, False)):
        # Without this function, Core's schedules make no finish.
        model.config.finalize_model_grads_func = finalized
        twins.zero("buffer")
        twins.run(lambda one: loss_of(one(x)).backward())
        if too_early:
            main_grad.clone()
            kinds = {hazard.kind for hazard in simulator.take_hazards()}
            assert kinds == ({"race"} if finalized else set())
            torch.accelerator.synchronize()
        model.finish_grad_sync()
        main_grad.clone()
        twins.check()


class Layer(nn.Linear):
    def __init__(self, **_):
        super().__init__(WIDTH, WIDTH)
        self.inside = lambda: None

    def forward(self, hidden_states, **_):
        self.inside()
        return super().forward(hidden_states).tanh(), None


class Decoder(nn.Module):
    """Core's block of six layers. With `first` and `output_layer`, there are eight buckets."""

    def __init__(self):
        from megatron.core.transformer import spec_utils, transformer_block

        super().__init__()
        config, groups = config_and_groups()
        layers = transformer_block.TransformerBlockSubmodules([spec_utils.ModuleSpec(Layer)] * 6)
        self.block = transformer_block.TransformerBlock(config, layers, pg_collection=groups)
        self.output_layer = nn.Linear(WIDTH, WIDTH)
        self.first = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, route=range(6)):
        layers, x = self.block.layers, self.first(x)
        self.block.layers = nn.ModuleList(layers[index] for index in route)
        try:
            return self.output_layer(self.block(x, None))
        finally:
            self.block.layers = layers


class Staged:
    """A model whose steps set all weights to a known value."""

    def __init__(self, rank, data=None, experts=None):
        """`experts`: a group of its own for the fifth layer."""
        self.module, self.value = Decoder().to(rank.device), 0
        for param in self.module.block.layers[4].parameters():
            param.allreduce = experts is None
        options = ("overlap_grad_reduce", "use_distributed_optimizer", "overlap_param_gather")
        self.model = core_wrapper(
            self.module, data=data, experts=experts, **dict.fromkeys(options, True), bucket_size=72
        )
        self.layers = list(self.module.block.layers)
        self._backend = self.model._engine_group.dense.comm.buckets._get_backend(rank.device)
        self.model.finish_grad_sync()

    def step(self):
        self.value += 1 / 64
        for buffer in (*self.model.buffers, *self.model.expert_parallel_buffers):
            for bucket in buffer.buckets:
                bucket.param_data.view(2, -1)[buffer.data_parallel_group.rank()].fill_(self.value)
        self.model.zero_grad_buffer()
        self._before = self._backend._get_sequence_number_for_group()

    def launched(self):
        return self._backend._get_sequence_number_for_group() - self._before

    def check(self, output, x, depth):
        weight = torch.full((WIDTH, WIDTH), self.value, device=x.device)
        for index in range(depth + 2):
            x = nn.functional.linear(x, weight, weight[0])
            x = x.tanh() if 0 < index <= depth else x
        assert torch.equal(output, x)


@on_ranks(2)
def test_gathers_are_launched_by_place_whichever_layers_a_rank_skips(rank):
    staged, x, ones = Staged(rank), batch(rank), torch.ones(1, device=rank.device)
    seen = {}

    def inside(index):
        seen[index] = staged.launched()
        if index in (2, 4):
            dist.all_reduce(ones)

    for index, layer in enumerate(staged.layers):
        layer.inside = lambda index=index: inside(index)
    for routes in [(range(6), range(6)), ([0, 1, 2, 4], [2, 3, 4, 5]), ([2, 4], [1, 2, 4])]:
        staged.step()
        seen.clear()
        output = staged.model(x, routes[rank.index])
        # Those of `first` and of the layers so far, and one more.
        assert seen == {index: index + 3 for index in routes[rank.index]}
        assert staged.launched() == 8
        dist.all_reduce(ones)
        loss_of(output).backward()
        staged.model.finish_grad_sync()
        staged.check(output, x, len(routes[rank.index]))


@on_ranks(2)
def test_staged_gathers_stay_matched_when_a_rank_leaves_the_usual_path(rank):
    staged, x = Staged(rank), batch(rank)
    model, layers = staged.model, staged.layers

    def read_ahead():
        side = torch.Stream(rank.device)
        with side, pytest.warns(match="read ahead of its layer"):
            assert (layers[4].weight == staged.value).all()
        assert staged.launched() == 6

    def interrupt():
        raise KeyboardInterrupt

    def nested_backward():
        with torch.enable_grad():
            layers[0].weight.sum().backward()

    events = [read_ahead, interrupt, nested_backward, "no forward", "abort"]
    for event in events:
        staged.step()
        odd = rank.index == 1
        layers[1].inside = event if odd and callable(event) else lambda: None
        with pytest.warns(match="aborted") if event == "abort" else contextlib.nullcontext():
            if odd and event is interrupt:
                with pytest.raises(KeyboardInterrupt):
                    model(x)
                assert staged.launched() == 8
            elif odd and event == "abort":
                model.abort_step()
            elif callable(event) or not odd:
                output = model(x)
                loss_of(output).backward()
                staged.check(output, x, 6)
            model.finish_grad_sync()
        assert all((param == staged.value).all() for param in model.parameters())


@pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters,
    reason="this torch sorts the ranks of every group",
)
@on_ranks(2)
def test_the_experts_gather_follows_the_step_whichever_stream_launches_it(rank):
    """Unlike the dense communicator, theirs has no earlier gather that waited for the step."""
    # On two ranks, only another order makes it another group.
    staged = Staged(rank, experts=dist.new_group([1, 0], sort_ranks=False))
    x, side, copies = batch(rank), torch.Stream(rank.device), []

    def read_ahead():
        with side, pytest.warns(match="read ahead of its layer"):
            copies.append(staged.layers[4].weight.clone())

    staged.layers[1].inside = read_ahead
    staged.step()
    output = staged.model(x)
    torch.accelerator.synchronize()
    staged.check(output, x, 6)
    assert (copies[0] == staged.value).all()


@on_ranks(2)
def test_models_that_start_together_are_not_staged(rank):
    both, ones = [Staged(rank), Staged(rank)], torch.ones(1, device=rank.device)
    both[0].layers[1].inside = lambda: dist.all_reduce(ones)
    for staged in both:
        staged.step()
    for staged in both[:: 1 - 2 * rank.index]:
        staged.check(staged.model(batch(rank)), batch(rank), 6)


@on_ranks(2)
def test_a_gather_that_could_not_be_launched_troubles_no_other_backward(rank):
    group = dist.new_group()
    staged = Staged(rank, group)
    staged.step()
    dist.destroy_process_group(group)
    with pytest.raises(RuntimeError, match="destroyed"):
        staged.model(batch(rank))
    leaf = torch.ones(1, requires_grad=True)
    leaf.sum().backward()
    assert leaf.grad == 1
