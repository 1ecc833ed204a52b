"""Every schedule of torch's pipelining, at its defaults, trains as the whole model does."""

import copy
import functools

import pytest
import torch
from support.oracle import WIDTH, Stack, wrap
from support.ranks import on_ranks
from support.split_model import groups_for
from torch import nn

import gradbuf

pytestmark = pytest.mark.cpu_only

# The stages of the first pipeline rank. The second has the others.
FIRST_RANKS_STAGES = {
    "ScheduleGPipe": [0],
    "Schedule1F1B": [0],
    "ScheduleLoopedBFS": [0, 2],
    "ScheduleInterleaved1F1B": [0, 2],
    "ScheduleInterleavedZeroBubble": [0, 2],
    "ScheduleZBVZeroBubble": [0, 3],
    "ScheduleDualPipeV": [0, 3],
}
# So large an eps makes the update follow the gradient's scale.
SETTINGS = {"lr": 0.5, "eps": 0.5}
OPTIMIZERS = {
    "stock": functools.partial(torch.optim.AdamW, **SETTINGS),
    "ours": functools.partial(gradbuf.optim.AdamW, **SETTINGS),
    "sharded": functools.partial(gradbuf.optim.AdamW, **SETTINGS, shard=True),
    "mixed sharded": lambda params: gradbuf.optim.MixedPrecisionOptimizer(
        torch.optim.AdamW(params, **SETTINGS), shard=True
    ),
}


class Pipeline:
    def __init__(self, rank, name, loss_fn=nn.functional.mse_loss, **wrapping):
        from torch.distributed import pipelining

        self.groups = groups = groups_for(pipeline=2)
        first = FIRST_RANKS_STAGES[name]
        self.whole = nn.Sequential(*(Stack(2) for _ in range(2 * len(first))))
        second = [index for index in range(len(self.whole)) if index not in first]
        self.indices = second if groups.pipeline.rank() else first
        self.models = [
            wrap(copy.deepcopy(self.whole[i]), parallel_groups=groups, **wrapping)
            for i in self.indices
        ]
        self.params = [param for model in self.models for param in model.parameters()]
        self.twins = [param for i in self.indices for param in self.whole[i].parameters()]
        stages = [
            pipelining.PipelineStage(model, i, len(self.whole), rank.device, group=groups.pipeline)
            for i, model in zip(self.indices, self.models, strict=True)
        ]
        stages = stages if len(stages) > 1 else stages[0]
        self.schedule = getattr(pipelining, name)(stages, 4, loss_fn=loss_fn)

    def run_batch(self):
        inputs, targets = torch.randn(2, 2, 8, WIDTH)
        replica = self.groups.data.rank()
        given = [inputs[replica]] if 0 in self.indices else []
        wanted = {"target": targets[replica]} if len(self.whole) - 1 in self.indices else {}
        self.schedule.step(*given, **wanted)
        nn.functional.mse_loss(self.whole(inputs), targets).backward()


@on_ranks(4)
@pytest.mark.parametrize("name", FIRST_RANKS_STAGES)
@pytest.mark.parametrize("kind", [*OPTIMIZERS, "shard_grads"])
def test_a_schedule_trains_as_the_whole_model_does(rank, name, kind):
    pipeline = Pipeline(rank, name, shard_grads=kind == "shard_grads")
    optimizers = (
        OPTIMIZERS.get(kind, OPTIMIZERS["sharded"])(pipeline.params),
        OPTIMIZERS["stock"](pipeline.whole.parameters()),
    )
    for set_to_none in (True, False, False, True):
        pipeline.run_batch()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        torch.testing.assert_close(pipeline.params, pipeline.twins)
    syncs = [model.report().syncs for model in pipeline.models]
    assert min(syncs) >= 4 if kind == "shard_grads" else set(syncs) == {4}


@on_ranks(4)
@pytest.mark.parametrize("name", FIRST_RANKS_STAGES)
def test_the_gradients_are_reduced_when_a_schedule_returns(rank, name):
    pipeline = Pipeline(rank, name)
    for _ in range(2):
        pipeline.run_batch()
        for param, twin in zip(pipeline.params, pipeline.twins, strict=True):
            torch.testing.assert_close(param.grad, twin.grad, rtol=1e-5, atol=1e-7)
            param.grad = twin.grad = None


@on_ranks(4)
@pytest.mark.parametrize("name", ["Schedule1F1B", "ScheduleZBVZeroBubble"])
@pytest.mark.parametrize("scaled", [True, False])
def test_one_stage_scales_the_loss_for_all(rank, name, scaled):
    def loss_fn(output, target):
        loss = nn.functional.mse_loss(output, target)
        return optimizer.scale_loss(loss) if scaled else loss

    pipeline = Pipeline(rank, name, loss_fn)
    optimizer = OPTIMIZERS["ours"](pipeline.params, loss_scale=64.0)
    pipeline.run_batch()
    if scaled:
        optimizer.step()
        norm = nn.utils.get_total_norm([param.grad for param in pipeline.whole.parameters()])
        torch.testing.assert_close(optimizer.grad_norm, norm)
    else:
        with pytest.raises(RuntimeError, match="never scaled"):
            optimizer.step()
