"""torch's tensor and pipeline parallelism, with gradbuf on the mesh's data dimension.

torchrun --nproc-per-node 8 examples/tensor_and_pipeline.py

It has two stages of two tensor ranks each, so any multiple of four ranks will do.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradbuf

WIDTH, BATCH, MICROBATCHES = 16, 64, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def train(mesh: DeviceMesh, steps: int = 40) -> list[float]:
    """Returns the losses on the last stage, and nothing on the others."""
    device = torch.device(mesh.device_type)
    stage, stages = mesh["pp"].get_local_rank(), mesh["pp"].size()
    # `norm` stays a plain parameter, so the tensor ranks of a stage must draw the same one.
    torch.manual_seed(stage)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    block = parallelize_module(Block().to(device), mesh["tp"], plan)

    model = gradbuf.DistributedDataParallel(block, device_mesh=mesh["dp"])
    optimizer = gradbuf.optim.AdamW(model.parameters(), lr=0.02, max_grad_norm=1.0, shard=True)
    own = PipelineStage(model, stage, stages, device, group=mesh["pp"].get_group())
    schedule = Schedule1F1B(own, MICROBATCHES, loss_fn=nn.functional.mse_loss)

    # All ranks of a replica see the same batches.
    data = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
    history = []
    for step in range(1, steps + 1):
        x, losses = torch.randn(BATCH, WIDTH, generator=data).to(device), []
        if stage == 0:
            schedule.step(x)
        else:
            schedule.step(target=x.flip(1), losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        if losses:
            history.append(torch.stack(losses).mean().item())
        if dist.get_rank() == dist.get_world_size() - 1 and (step == 1 or step % 10 == 0):
            print(f"step {step:>3}  loss {history[-1]:.4f}  norm {optimizer.grad_norm:.4f}")
    return history


if __name__ == "__main__":
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    replicas = dist.get_world_size() // 4
    train(init_device_mesh(kind, (2, replicas, 2), mesh_dim_names=("pp", "dp", "tp")))
    dist.destroy_process_group()
