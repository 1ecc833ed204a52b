"""The wrapper for Megatron Core on an accelerator, where start_grad_sync() has its own stream."""

import types

import pytest
import simulator
import torch
import torch.distributed as dist
from support.main_grad_only import MainGradTwins
from support.oracle import Stack, batch, loss_of
from support.ranks import on_ranks

POOL = "megatron"
pytestmark = [pytest.mark.sim, pytest.mark.heavy]


def core_wrapper(module, stages=1, **options):
    from megatron.core import distributed, process_groups_config, transformer

    from gradbuf.integrations import megatron

    data, alone = dist.group.WORLD, types.SimpleNamespace(rank=lambda: 0, size=lambda: 1)
    pipeline = types.SimpleNamespace(rank=lambda: 0, size=lambda: stages)
    groups = process_groups_config.ProcessGroupCollection(
        dp=data, dp_cp=data, expt_dp=data, tp=alone, pp=pipeline, ep=alone
    )
    config = transformer.TransformerConfig(num_layers=1, num_attention_heads=1)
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
def test_a_pipeline_stage_waits_for_its_reduction_only_in_finish_grad_sync(rank):
    twins = MainGradTwins(
        rank, Stack(), wrapper=lambda module: core_wrapper(module, 2, overlap_grad_reduce=True)
    )
    model, x = twins.wrapped, batch(rank)
    main_grad = model.module.layers[0].weight.main_grad
    for too_early in (False, True, False):
        twins.zero("buffer")
        twins.run(lambda one: loss_of(one(x)).backward())
        if too_early:
            main_grad.clone()
            assert {hazard.kind for hazard in simulator.take_hazards()} == {"race"}
            torch.accelerator.synchronize()
        model.finish_grad_sync()
        main_grad.clone()
        twins.check()
