"""What the wrappers for both generations of Megatron share."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradbuf import _compiler, _report
from gradbuf._buffers.inventory import Inventory, all_names
from gradbuf._buffers.layout import Layout
from gradbuf._comm.parallel import ModelPosition
from gradbuf._engine import creation
from gradbuf._engine import group as _family
from gradbuf._engine.engine import Engine, Settings, close_family

# Megatron's layers and TransformerEngine's say under these names that they add into `main_grad`.
_FUSION_SWITCHES = ("gradient_accumulation_fusion", "fuse_wgrad_accumulation")


def direct_names(module: nn.Module, configured: bool = False) -> set[str]:
    """All parameters or none: a fused layer may be handed another module's weight."""
    switches = (vars(child).get(name) for child in module.modules() for name in _FUSION_SWITCHES)
    return all_names(module) if configured or any(switches) else set()


def settings_for(layout: Layout, **changes: Any) -> Settings:
    """Megatron broadcasts weights on request only, and buffers never."""
    usual: dict[str, Any] = {
        "fp32_grads": False,
        "publishes_grad": False,
        "wire_dtype": torch.float32,
        "has_experts": False,
    }
    return Settings(
        layout=layout,
        init_sync=False,
        init_sync_buffers=False,
        sync_buffers=False,
        position=ModelPosition(),
        own_optimizers=False,
        **usual | changes,
    )


class MegatronWrapper(nn.Module):
    module: nn.Module
    # None for a pipeline stage that has no parameters.
    _engine: Engine | None = None

    def _start(
        self,
        prepare: Callable[[], tuple[Inventory, Settings]],
        group: dist.ProcessGroup | None,
    ) -> Engine:
        self._engine = engine = creation.create(prepare, group)
        weakref.finalize(self, close_family, engine).atexit = False
        return engine

    def _engines(self) -> list[Engine]:
        return [] if self._engine is None else _family.members(self._engine)

    @_compiler.passed_over
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled() and self._before_forward()
        output = self.module(*inputs, **kwargs)
        return self._after_forward(output) if trains else output

    @torch._disable_dynamo
    def _before_forward(self) -> bool:
        return self._engine is not None and _family.before_forward(self._engine, self.module)

    @torch._disable_dynamo
    def _after_forward(self, output: Any) -> Any:
        assert self._engine is not None
        return _family.after_forward(self._engine, output, self.module.training)

    def zero_grad_buffer(self) -> None:
        if self._engine is not None:
            _family.zero(self._engine)

    def _finish_sync(self) -> None:
        if self._engine is None:
            return
        _family.finish_sync(self._engine)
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
        if self._engine is not None:
            _family.abort(self._engine)

    @property
    def step_aborted(self) -> bool:
        return self._engine is not None and self._engine.aborted

    def report(self) -> _report.Report:
        """Describes the last sync on this rank."""
        if self._engine is None:
            raise RuntimeError("gradbuf: this model has no parameters, so nothing is synced.")
        return _report.report(self._engines())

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
