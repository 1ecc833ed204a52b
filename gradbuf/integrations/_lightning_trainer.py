"""The strategy for Lightning's Trainer."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.optim import Optimizer

from gradbuf._ddp.wrapper import DistributedDataParallel, engine_group_of
from gradbuf.integrations import _lightning_files, _lightning_shared, _routing
from gradbuf.optim._interface import gradients_of

_CLIPS: dict[str, Callable[..., object]] = {
    "clip_grad_by_norm": functools.partial(_routing.clip_by_norm, return_norm=False),
    "clip_grad_by_value": _routing.clip_by_value,
}


def _clip(
    plugin: Precision, method: str, step_follows: bool, optimizer: Optimizer, clip_val: float
) -> None:
    if gradients_of(optimizer):
        with _routing.clipping([optimizer], step_follows):
            params = _lightning_shared.params_to_clip(plugin, optimizer)
            _CLIPS[method]([optimizer], params, clip_val)
    else:
        getattr(Precision, method)(plugin, optimizer, clip_val)


def _save_checkpoint(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Only here is the state that the strategy is asked for sure to come back to be written."""
    with _lightning_files.saving(trainer.strategy):
        Trainer.save_checkpoint(trainer, *args, **kwargs)


class _ManualWrapper(DistributedDataParallel):
    def _after_forward(self, output: Any) -> Any:
        # Backward has run already, so callbacks get the step's outputs without autograd nodes.
        return output


class GradbufStrategy(_lightning_shared.Registered, DDPStrategy):
    """Lightning's DDPStrategy on gradbuf. Keywords that are not its own go to gradbuf's wrapper."""

    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self._model_averaging_period or isinstance(self._ddp_comm_state, PostLocalSGDState):
            raise ValueError(
                "gradbuf: post-local SGD (model_averaging_period, PostLocalSGDState) is not "
                "supported, since all ranks get the same gradients. Use DDPStrategy for it."
            )
        self._undo_routing: list[Callable[[], None]] = []

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        kind = DistributedDataParallel if model.automatic_optimization else _ManualWrapper
        # Not on Lightning's side stream: training would not wait for the first broadcast there.
        return kind(model, self.determine_ddp_device_ids(), **self._ddp_kwargs)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        if not _routing.ours(self.optimizers) or self._undo_routing:
            return
        ours = _routing.keeps(self, GradbufStrategy, "optimizer_state", "save_checkpoint")
        if ours and _routing.keeps(trainer, Trainer, "save_checkpoint"):
            vars(trainer)["save_checkpoint"] = functools.partial(_save_checkpoint, trainer)
        # The plugin keeps its class, under whose name a checkpoint stores the loss scale.
        plugin = self.precision_plugin
        if (scaler := getattr(plugin, "scaler", None)) is not None:
            _lightning_shared.route_scaler(plugin)
            self._undo_routing.append(functools.partial(setattr, plugin, "scaler", scaler))
        module = trainer.lightning_module
        step_follows = module.automatic_optimization and _routing.keeps(
            module, LightningModule, "configure_gradient_clipping", "optimizer_step"
        )
        for method in _CLIPS:
            if getattr(getattr(plugin, method), "__func__", None) is getattr(Precision, method):
                setattr(plugin, method, functools.partial(_clip, plugin, method, step_follows))
                self._undo_routing.append(functools.partial(delattr, plugin, method))

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        scaled = _routing.scale_loss(self.optimizers, closure_loss)
        return super().backward(scaled, *args, **kwargs)

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        if isinstance(self.model, _ManualWrapper):
            # Since the wrapper's forward began, the step may have zeroed gradients, whose slots
            # must be cleared before a layer adds into them.
            engine_group_of(self.model).prepare_reducers()
        super().pre_backward(closure_loss)

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        """Lightning's would flush torch's reducer under static_graph. Backward has synced."""

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        def then_unscale() -> Any:
            result = closure()
            # Lightning promises true gradients to the hooks between the closure and the update.
            gradients = gradients_of(optimizer)
            if gradients and gradients.scale.enabled and not gradients.sharded:
                gradients.unscale()
            return result

        return super().optimizer_step(optimizer, then_unscale, *args, **kwargs)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if (gradients := gradients_of(optimizer)) is None:
            return super().optimizer_state(optimizer)
        closed = not isinstance(self.model, DistributedDataParallel)
        return _lightning_files.state_of(self, gradients.binding.optimizer, wrapper_closed=closed)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if not _lightning_files.wrote(self, checkpoint, filepath, storage_options):
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # The optimizers do not exist yet, so any of them may be sharded.
        with _lightning_files.mapping(self, ["optimizer_states"]):
            return super().load_checkpoint(*args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        pairs = zip(self.optimizers, checkpoint["optimizer_states"], strict=False)
        # torch's optimizers keep the tensors that they are given, which are the mapped file's.
        states = [state if gradients_of(own) else copy.deepcopy(state) for own, state in pairs]
        super().load_optimizer_state_dict({**checkpoint, "optimizer_states": states})

    def teardown(self) -> None:
        while self._undo_routing:
            self._undo_routing.pop()()
        try:
            # Lightning moves the weights to the CPU next, and a traceback may keep the wrapper.
            if isinstance(self.model, DistributedDataParallel):
                engine_group_of(self.model).close()
        finally:
            super().teardown()
