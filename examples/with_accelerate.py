"""An ordinary Accelerate loop on gradbuf, with accumulation, clipping, saving and resuming.

The model learns to add and to multiply, with a head for each. Every batch leaves one head unused.

    python examples/with_accelerate.py [--epochs N] [--output FOLDER] [--resume]
    torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import gradbuf
from gradbuf.integrations.accelerate import Accelerator  # in place of accelerate's

TASKS = {"add": torch.sum, "multiply": torch.prod}


class Calculator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU())
        self.heads = nn.ModuleDict({task: nn.Linear(64, 1) for task in TASKS})

    def forward(self, pairs: torch.Tensor, task: str) -> torch.Tensor:
        return self.heads[task](self.body(pairs)).squeeze(1)


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--output", type=Path, help="a folder to save the training state in")
    parser.add_argument("--resume", action="store_true", help="start from the state in --output")
    arguments = parser.parse_args(argv)
    if arguments.resume and not (arguments.output and arguments.output.is_dir()):
        parser.error("--resume needs the --output folder of an earlier run")

    accelerator = Accelerator(
        cpu=not torch.cuda.is_available(), mixed_precision="bf16", gradient_accumulation_steps=2
    )
    torch.manual_seed(0)
    model = Calculator()
    # torch.optim.AdamW works here too.
    optimizer = gradbuf.optim.AdamW(model.parameters(), lr=5e-3, shard=True)
    loader = DataLoader(torch.randn(2048, 2), batch_size=32, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if arguments.resume:
        accelerator.load_state(arguments.output)

    losses = []
    for epoch in range(1, arguments.epochs + 1):
        total = torch.zeros((), device=accelerator.device)
        for index, pairs in enumerate(loader):
            task = list(TASKS)[(index + accelerator.process_index) % 2]
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(pairs, task), TASKS[task](pairs, 1))
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            total += loss.detach()
        losses.append(accelerator.reduce(total / len(loader), "mean").item())
        accelerator.print(f"epoch {epoch}  loss {losses[-1]:.4f}")

    if arguments.output:
        accelerator.save_state(arguments.output)
    accelerator.print(model.report())
    accelerator.wait_for_everyone()
    return losses


if __name__ == "__main__":
    main()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
