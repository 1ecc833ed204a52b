"""LightningModules, and a Trainer on ranks that are running already."""

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from gradbuf.integrations.lightning import GradbufStrategy
from support.lightning_models import (
    STEPS,
    Heads,
    StartedRanks,
    assert_agree,
    batch,
    counterpart,
    grad_scaler,
    optimizer_named,
)


class Automatic(lightning.LightningModule):
    def __init__(self, make_optimizer, autocast=True, overflow_at=None, net=Heads):
        super().__init__()
        self.net = net(autocast)
        self.make_optimizer = make_optimizer
        self.overflow_at = overflow_at

    def loss(self, number):
        loss = self.net(batch(number).to(self.dtype), number)
        return loss * 1e38 if (number, self.global_rank) == (self.overflow_at, 1) else loss

    def training_step(self, number):
        return self.loss(number)

    def validation_step(self, number):
        self.log("loss", self.loss(number), batch_size=1, sync_dist=True)

    test_step = validation_step

    def predict_step(self, number):
        return self.loss(number)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Automatic):
    """Two backwards and a step for each batch. Only the second backward syncs."""

    def __init__(self, make_optimizer, clip=None, **options):
        super().__init__(make_optimizer, **options)
        self.automatic_optimization = False
        self.clip = clip

    def training_step(self, number):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        with optimizer.toggle_model(sync_grad=False):
            self.manual_backward(self.loss(number + 100))
        loss = self.loss(number)
        self.manual_backward(loss)
        if self.clip:
            self.clip_before_step(optimizer)
        optimizer.step()
        self.lr_schedulers().step()
        return {"seen": loss.detach()}

    def clip_before_step(self, optimizer):
        self.clip_gradients(optimizer, 0.1, self.clip)

    def on_train_batch_end(self, outputs, *_):
        assert not outputs["seen"].requires_grad


class Adversaries(lightning.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        torch.manual_seed(dist.get_rank())
        self.automatic_optimization = False
        self.make_optimizer = make_optimizer
        self.maker = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 6))
        self.judge = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 1))

    def training_step(self, number):
        for sign, optimizer in zip((-1, 1), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            gap = self.judge(self.maker(batch(number))) - self.judge(batch(number + 100))
            optimizer.zero_grad()
            self.manual_backward(nn.functional.softplus(sign * gap).mean())
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [self.make_optimizer(part.parameters()) for part in (self.maker, self.judge)]


def torch_ddp():
    return DDPStrategy(find_unused_parameters=True)


def trainer(strategy=None, fp16=False, plugins=(), **options):
    plugins = [StartedRanks(), *plugins]
    if fp16:
        plugins.append(MixedPrecision("16-mixed", "cpu", grad_scaler()))
    quiet = {"enable_checkpointing": False, "max_epochs": 1}
    return lightning.Trainer(
        accelerator="cpu",
        devices=2,
        # About 3 buckets.
        strategy=strategy or GradbufStrategy(bucket_cap_mb=0.001),
        plugins=plugins,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **quiet | options,
    )


def fit(module, strategy=None, batches=range(STEPS), resume=None, **options):
    made = trainer(strategy, **options)
    made.fit(module, batches, ckpt_path=resume)
    return made


def compare(rank, kind, optimizer, tolerance, **options):
    """Returns the Trainers, gradbuf's first."""
    ours = fit(kind(optimizer_named(optimizer)), **options)
    theirs = fit(kind(counterpart(optimizer)), torch_ddp(), **options)
    assert ours.global_step == theirs.global_step >= STEPS
    assert_agree(rank, ours.lightning_module, theirs.lightning_module, tolerance)
    return ours, theirs
