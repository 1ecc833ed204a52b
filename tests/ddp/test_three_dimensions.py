"""torch's pipelining and tensor parallelism together train as the whole model does."""

import pytest
import torch
from support.placed_model import MAX_NORM, MODES, TOKENS, WIDTH, Net, mesh_of, split, whole
from support.ranks import on_ranks
from torch import nn

import gradbuf

pytestmark = pytest.mark.cpu_only


class Pipeline:
    def __init__(self, mesh, name, mode, twin, indices):
        from torch.distributed import pipelining

        self.mesh, self.twin, self.indices, self.clips = mesh, twin, indices, mode != "stock"
        options, make_optimizer = MODES[mode]
        nets = (split(twin[i], mesh["tp"]) for i in indices)
        self.models = nn.ModuleList(
            gradbuf.DistributedDataParallel(net, device_mesh=mesh["dp"], **options) for net in nets
        )
        self.optimizer = make_optimizer(self.models.parameters())
        group, device = mesh["pp"].get_group(), torch.device("cpu")
        stages = [
            pipelining.PipelineStage(model, index, len(twin), device, group=group)
            for index, model in zip(indices, self.models, strict=True)
        ]
        stages = stages if len(stages) > 1 else stages[0]
        self.schedule = getattr(pipelining, name)(stages, 2, loss_fn=nn.functional.mse_loss)

    def step(self, twins_optimizer):
        replicas, replica = self.mesh["dp"].size(), self.mesh["dp"].get_local_rank()
        inputs, targets = torch.randn(2, replicas, 4, TOKENS, WIDTH)
        given = [inputs[replica]] if 0 in self.indices else []
        wanted = {"target": targets[replica]} if len(self.twin) - 1 in self.indices else {}
        self.schedule.step(*given, **wanted)
        self.optimizer.step()
        nn.functional.mse_loss(self.twin(inputs), targets).backward()
        if self.clips:
            norm = nn.utils.clip_grad_norm_(self.twin.parameters(), MAX_NORM)
            torch.testing.assert_close(self.optimizer.grad_norm, norm)
        twins_optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        twins_optimizer.zero_grad()
        twins = [param for index in self.indices for param in self.twin[index].parameters()]
        torch.testing.assert_close(list(map(whole, self.models.parameters())), twins)


@on_ranks(8)
@pytest.mark.parametrize(
    ("name", "mode", "resumes"),
    [
        ("Schedule1F1B", "shard_grads", True),
        ("ScheduleInterleavedZeroBubble", "sharded", False),
    ],
)
def test_a_schedule_trains_and_resumes_at_another_tensor_size(rank, tmp_path, name, mode, resumes):
    mesh = mesh_of(pp=2, dp=2, tp=2)
    stage = mesh["pp"].get_local_rank()
    indices = [stage, stage + 2] if "Interleaved" in name else [stage]
    twin = nn.Sequential(*(Net() for _ in range(2 * len(indices))))
    twins_optimizer = MODES["stock"][1](twin.parameters())
    first = Pipeline(mesh, name, mode, twin, indices)
    for _ in range(2):
        first.step(twins_optimizer)
    if resumes:
        gradbuf.save_checkpoint(tmp_path, first.models, first.optimizer)
        second = Pipeline(mesh_of(pp=2, dp=1, tp=4), name, mode, twin, indices)
        gradbuf.load_checkpoint(tmp_path, second.models, second.optimizer)
        second.step(twins_optimizer)


@on_ranks(8)
def test_the_example_learns(rank):
    from examples import tensor_and_pipeline

    mesh = mesh_of(pp=2, dp=2, tp=2)
    losses = tensor_and_pipeline.train(mesh, steps=12)
    assert losses[-1] < losses[0] / 2 if mesh["pp"].get_local_rank() else not losses
