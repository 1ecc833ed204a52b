"""The strategy for Fabric."""

import weakref
from typing import Any

import torch
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.optim import Optimizer

from gradbuf._ddp.wrapper import DistributedDataParallel
from gradbuf.integrations import _lightning_files, _lightning_shared, _routing
from gradbuf.optim._interface import gradients_of


class GradbufFabricStrategy(_lightning_shared.Registered, DDPStrategy):
    """Fabric's DDPStrategy on gradbuf. Keywords that are not its own go to gradbuf's wrapper."""

    _optimizers: tuple[weakref.ref[Optimizer], ...] = ()

    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        # Not on Lightning's side stream: training would not wait for the first broadcast there.
        return DistributedDataParallel(module, self._determine_ddp_device_ids(), **self._ddp_kwargs)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if optimizer not in self._live_optimizers():
            self._optimizers = (*self._optimizers, weakref.ref(optimizer))
        if gradients := gradients_of(optimizer):
            _lightning_shared.route_scaler(self.precision)
            if gradients.scale.enabled:
                # Fabric forbids loss.backward() once a strategy has a backward() of its own.
                self.__dict__["backward"] = self._scaled_backward
        return super().setup_optimizer(optimizer)

    def _live_optimizers(self) -> list[Optimizer]:
        return [optimizer for ref in self._optimizers if (optimizer := ref()) is not None]

    def _scaled_backward(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        scaled = _routing.scale_loss(self._live_optimizers(), tensor)
        type(self).backward(self, scaled, *args, **kwargs)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> torch.Tensor:
        if not gradients_of(optimizer):
            return super().clip_gradients_norm(
                module, optimizer, max_norm, norm_type, error_if_nonfinite
            )
        with _routing.clipping([optimizer]):
            params = _lightning_shared.params_to_clip(self.precision, optimizer)
            norm = _routing.clip_by_norm([optimizer], params, max_norm, norm_type)
        assert norm is not None
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                "gradbuf: the gradients' norm is non-finite, so they cannot be clipped. With "
                "error_if_nonfinite=False the optimizer skips such a step."
            )
        return norm

    def clip_gradients_value(
        self, module: nn.Module, optimizer: Optimizer, clip_val: float
    ) -> None:
        if not gradients_of(optimizer):
            return super().clip_gradients_value(module, optimizer, clip_val)
        with _routing.clipping([optimizer]):
            params = _lightning_shared.params_to_clip(self.precision, optimizer)
            _routing.clip_by_value([optimizer], params, clip_val)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if gradients_of(optimizer):
            return _lightning_files.state_of(self, optimizer)
        return super().get_optimizer_state(optimizer)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        with _lightning_files.saving(self):
            checkpoint = self._convert_stateful_objects_in_state(state, filter=filter or {})
            if not _lightning_files.wrote(self, checkpoint, path, storage_options):
                if self.is_global_zero:
                    self.checkpoint_io.save_checkpoint(
                        checkpoint=checkpoint, path=path, storage_options=storage_options
                    )

    def load_checkpoint(
        self, path: Any, state: Any = None, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        named = state.items() if isinstance(state, dict) else ()
        keys = None if gradients_of(state) else [key for key, own in named if gradients_of(own)]
        with _lightning_files.mapping(self, keys):
            return super().load_checkpoint(path, state, *args, **kwargs)
