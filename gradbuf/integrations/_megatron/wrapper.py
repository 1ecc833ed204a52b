"""What the wrappers for both generations of Megatron share."""

import functools
from typing import Any

import torch
from torch import nn

from gradbuf import _torch
from gradbuf._buffers import all_names
from gradbuf._engine import Engine, EngineGroup, Report, Settings, make_report

# Megatron's layers and TransformerEngine's say under these names that they add into `main_grad`.
_FUSION_SWITCHES = ("gradient_accumulation_fusion", "fuse_wgrad_accumulation")


def direct_names(module: nn.Module, configured: bool = False) -> set[str]:
    """All parameters or none: a fused layer may be handed another module's weight."""
    switches = (vars(child).get(name) for child in module.modules() for name in _FUSION_SWITCHES)
    return all_names(module) if configured or any(switches) else set()


# Megatron reads `main_grad` alone, steps with its own optimizers, and broadcasts on request only.
settings_for = functools.partial(Settings, publishes_grad=False, own_optimizers=False)


class MegatronWrapper(nn.Module):
    module: nn.Module
    # Stays empty for a pipeline stage that has no parameters.
    _engine_group = EngineGroup()

    def _engines(self) -> list[Engine]:
        return self._engine_group.engines

    @_torch.passed_over
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled() and self._before_forward()
        output = self.module(*inputs, **kwargs)
        return self._after_forward(output) if trains else output

    @_torch.disable_dynamo
    def _before_forward(self) -> bool:
        return self._engine_group.before_forward(self.module)

    @_torch.disable_dynamo
    def _after_forward(self, output: Any) -> Any:
        return self._engine_group.after_forward(output, self.module.training)

    def zero_grad_buffer(self) -> None:
        self._engine_group.zero()

    def _finish_sync(self) -> None:
        self._engine_group.finish_sync()
        for entry in (entry for engine in self._engines() for entry in engine.inventory.entries):
            if not entry.direct and vars(entry.param).get("grad_added_to_main_grad"):
                raise RuntimeError(
                    f"gradbuf: a layer added into the main_grad of '{entry.name}', and its "
                    "placeholder gradient was added too. Give the parameter "
                    "grad_added_to_main_grad = False before wrapping."
                )

    def broadcast_params(self) -> None:
        """Gives all data-parallel ranks the first one's parameters."""
        for engine in self._engines():
            engine.broadcast_state(0, with_buffers=False)

    def abort_step(self) -> None:
        """Call on a rank whose backward raised. Its data-parallel group drops the gradients."""
        self._engine_group.abort_step()

    @property
    def step_aborted(self) -> bool:
        return self._engine_group.aborted

    def report(self) -> Report:
        """Describes the last sync on this rank."""
        if not self._engines():
            raise RuntimeError("gradbuf: this model has no parameters, so nothing is synced.")
        return make_report(self._engines())

    def state_dict(  # type: ignore[override]
        self, prefix: str = "", keep_vars: bool = False, destination: Any = None
    ) -> dict[str, Any]:
        """The module's own, with no `module.` before the keys."""
        extra = {} if destination is None else {"destination": destination}
        return self.module.state_dict(prefix=prefix, keep_vars=keep_vars, **extra)

    def state_dict_for_save_checkpoint(self, prefix: str = "", keep_vars: bool = False) -> Any:
        own: Any = getattr(self.module, "state_dict_for_save_checkpoint", self.module.state_dict)
        return own(prefix=prefix, keep_vars=keep_vars)

    def load_state_dict(self, state_dict: Any, strict: bool = True) -> Any:  # type: ignore[override]
        return self.module.load_state_dict(state_dict, strict=strict)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("gradbuf: a wrapper for Megatron cannot be copied. Copy its .module.")
