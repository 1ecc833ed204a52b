"""Trains a model with three heads under Lightning's Trainer, with a sharded optimizer.

Each rank trains one head at a time, so the others go unused. That needs no flag.

    python examples/with_lightning.py

starts a rank on every GPU, or two on the CPU.
"""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradbuf
from gradbuf.integrations.lightning import GradbufStrategy

TASKS = (torch.sin, torch.tanh, torch.abs)


class ThreeHeads(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU())
        self.heads = nn.ModuleList(nn.Linear(64, 4) for _ in TASKS)

    def training_step(self, x: torch.Tensor, index: int) -> torch.Tensor:
        task = (index + self.global_rank) % len(TASKS)
        loss = nn.functional.mse_loss(self.heads[task](self.trunk(x)).float(), TASKS[task](x))
        if index % 30 == 0:
            self.print(f"batch {index:>3}  loss {loss.item():.3f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return gradbuf.optim.AdamW(self.parameters(), lr=1e-2, shard=True)

    def on_train_end(self) -> None:
        weights = self.all_gather(nn.utils.parameters_to_vector(self.parameters()))
        if not (weights == weights[0]).all():
            sys.exit("The ranks' weights differ.")
        self.print(f"\n{self.trainer.model.report()}\nAll ranks hold identical weights.")


def main() -> None:
    torch.manual_seed(0)
    ranks = torch.cuda.device_count() or 2
    trainer = lightning.Trainer(
        strategy=GradbufStrategy(bucket_cap_mb=0.01),
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=ranks,
        precision="bf16-mixed",
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(ThreeHeads(), DataLoader(torch.randn(ranks * 160 * 32, 4), batch_size=32))


if __name__ == "__main__":
    main()
