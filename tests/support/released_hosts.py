"""One small run under each framework, which gives the same bits on 1, 2 and 4 ranks.

It also writes the checkpoints that a release leaves. Run it with that release on the path:

torchrun --standalone --nproc-per-node 4 tests/support/released_hosts.py tests/checkpoints/<release>

It uses only gradbuf's public names, and nothing of the tests'.
"""

import contextlib
import functools
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gradbuf


class Net(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        weights = (torch.linspace(1, 2, size).bfloat16() for size in sizes)
        self.weights = nn.ParameterList(weights)

    def forward(self, x=None):
        return {"loss": sum(weight.square().sum().float() for weight in self.weights)}


def _read(file):
    dist.barrier()
    return torch.load(file, mmap=True)


@dataclass
class Run:
    """Each framework's method trains up to `steps`, saves to `path`, and reads the state back."""

    path: Path
    steps: int
    resume: Path | None = None
    shard: bool = True
    sizes: tuple[int, ...] = (300, 70)

    def watching(self, phase):
        return contextlib.nullcontext()

    def optimizer(self, params):
        # So large an eps makes the update follow the gradient's scale.
        return gradbuf.optim.AdamW(params, lr=0.125, eps=0.5, shard=self.shard)

    def _loop(self, model, optimizer, backward, save, load):
        if self.resume:
            with self.watching("resume"):
                load()
            with self.watching("load again"):
                load()
        done = max((int(state["step"]) for state in optimizer.optimizer.state.values()), default=0)
        for _ in range(done, self.steps):
            backward(model()["loss"])
            optimizer.step()
            optimizer.zero_grad()
        with self.watching("save"):
            save()

    def accelerate(self):
        from gradbuf.integrations.accelerate import Accelerator

        host, net = Accelerator(cpu=True), Net(self.sizes)
        model, optimizer = host.prepare(net, self.optimizer(net.parameters()))
        save = functools.partial(host.save_state, self.path)
        self._loop(model, optimizer, host.backward, save, lambda: host.load_state(self.resume))
        return _read(self.path / "optimizer.bin")

    def trainer(self):
        import transformers

        from gradbuf.integrations.transformers import Trainer

        watching = self.watching

        class Watched(Trainer):
            def _save_checkpoint(self, *args):
                with watching("save"):
                    super()._save_checkpoint(*args)

            def _load_optimizer_and_scheduler(self, checkpoint):
                with watching("resume"):
                    super()._load_optimizer_and_scheduler(checkpoint)

        settings = {"max_grad_norm": 0, "lr_scheduler_type": "constant", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            str(self.path), max_steps=self.steps, use_cpu=True, **settings
        )
        net, rows = Net(self.sizes), [{"x": 0}] * 256
        optimizers = self.optimizer(net.parameters()), None
        host = Watched(net, arguments, train_dataset=rows, optimizers=optimizers)
        host.remove_callback(transformers.PrinterCallback)
        host.train(self.resume and str(self.resume / "checkpoint-2"))
        return _read(self.path / f"checkpoint-{self.steps}/optimizer.pt")

    def _lightning_options(self, strategy):
        from lightning.fabric.plugins.environments import LightningEnvironment

        class Started(LightningEnvironment):
            creates_processes_externally = True

            def local_rank(self):
                return dist.get_rank()

        devices = {"accelerator": "cpu", "devices": dist.get_world_size()}
        return devices | {"strategy": strategy, "plugins": [Started()], "precision": "bf16-true"}

    def fabric(self):
        import lightning

        from gradbuf.integrations.lightning import GradbufFabricStrategy

        host = lightning.Fabric(**self._lightning_options(GradbufFabricStrategy()))
        host.launch()
        net = Net(self.sizes)
        model, optimizer = host.setup(net, self.optimizer(net.parameters()))
        state = {"model": model, "optimizer": optimizer}
        save = functools.partial(host.save, self.path, state)
        self._loop(model, optimizer, host.backward, save, lambda: host.load(self.resume, state))
        return _read(self.path)["optimizer"]

    def lightning(self):
        import lightning

        from gradbuf.integrations.lightning import GradbufStrategy

        run, resuming = self, contextlib.ExitStack()

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Net(run.sizes)

            def training_step(self, _):
                resuming.close()
                return self.net()["loss"]

            def configure_optimizers(self):
                return run.optimizer(self.parameters())

            def on_train_end(self):
                with run.watching("save"):
                    self.trainer.save_checkpoint(run.path)

        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        options = self._lightning_options(GradbufStrategy()) | dict.fromkeys(quiet, False)
        host, module = lightning.Trainer(max_epochs=self.steps, **options), Module()
        resuming.enter_context(self.watching("resume"))
        host.fit(module, range(1), ckpt_path=self.resume)
        return _read(self.path)["optimizer_states"][0]


def main(folder):
    dist.init_process_group("gloo")
    for host in ("accelerate", "trainer", "fabric", "lightning"):
        getattr(Run(folder / host, steps=2), host)()
    if dist.get_rank() == 0:
        for pattern in ("rng_state_*", "random_states_*", "training_args.bin"):
            for large_and_not_needed in folder.rglob(pattern):
                large_and_not_needed.unlink()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
