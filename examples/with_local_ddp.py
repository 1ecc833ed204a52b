"""The loop of an older Megatron-LM, on one encoder with two decoders and no contiguous buffers.

torchrun --nproc-per-node 2 examples/with_local_ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

from gradbuf.integrations.megatron import LocalDDP


class TwoDecoders(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(8, 32)
        self.decoders = nn.ModuleList(nn.Linear(32, 8) for _ in range(2))

    def forward(self, x: torch.Tensor, task: int) -> torch.Tensor:
        return self.decoders[task](self.encoder(x))


def main(steps: int = 60) -> list[float]:
    device = torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")
    torch.manual_seed(dist.get_rank())
    # Inside Megatron the group is found by itself.
    model = LocalDDP(TwoDecoders().to(device), False, False, process_group=dist.group.WORLD)
    model.broadcast_params()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

    losses = []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        task, x = step % 2, torch.randn(16, 8, device=device)
        loss = nn.functional.mse_loss(model(x, task), -x if task else x)
        loss.backward()
        model.allreduce_gradients()
        # Megatron's optimizer does this, and its own wrapper has no main_grad for the idle decoder.
        for param in model.parameters():
            param.grad, param.main_grad = param.main_grad, None
        optimizer.step()
        losses.append(loss.item())
        if dist.get_rank() == 0 and (step == 1 or step % 20 == 0):
            print(f"step {step:>3}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    main()
    dist.destroy_process_group()
