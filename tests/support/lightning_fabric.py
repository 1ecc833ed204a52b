"""A training loop under Fabric, on ranks that are running already."""

import lightning
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import DDPStrategy

from gradbuf.integrations.lightning import GradbufFabricStrategy
from support.lightning_models import STEPS, Heads, StartedRanks, batch, grad_scaler


def torch_ddp():
    return DDPStrategy(find_unused_parameters=True)


def launch(strategy=None, fp16=False, **options):
    plugins = [StartedRanks()]
    if fp16:
        plugins.append(MixedPrecision("16-mixed", "cpu", grad_scaler()))
    strategy = strategy or GradbufFabricStrategy(bucket_cap_mb=0.001)
    fabric = lightning.Fabric(
        accelerator="cpu", devices=2, strategy=strategy, plugins=plugins, **options
    )
    fabric.launch()
    return fabric


class Run:
    def __init__(self, make_optimizer, strategy=None, jointly=True, autocast=True, **options):
        self.fabric = launch(strategy, **options)
        model = Heads(autocast)
        if jointly:
            self.model, self.optimizer = self.fabric.setup(
                model, make_optimizer(model.parameters())
            )
        else:
            self.model = self.fabric.setup_module(model)
            self.optimizer = self.fabric.setup_optimizers(make_optimizer(model.parameters()))
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.norms = []

    def backward(self, number, factor=1.0):
        self.fabric.backward(self.model(batch(number), number) * factor)

    def clip(self, **limit):
        return self.fabric.clip_gradients(self.model, self.optimizer, **limit)

    def train(self, steps=range(STEPS), accumulate=False, overflow_at=None, **limit):
        for number in steps:
            if accumulate:
                with self.fabric.no_backward_sync(self.model):
                    self.backward(number + 100)
            overflows = (number, self.fabric.global_rank) == (overflow_at, 1)
            self.backward(number, 1e38 if overflows else 1.0)
            if limit:
                self.norms.append(self.clip(error_if_nonfinite=False, **limit))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self
