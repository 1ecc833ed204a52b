"""Accelerate's Accelerator, with gradbuf's wrapper in place of torch's. See docs/huggingface.md."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from gradbuf._ddp.wrapper import DistributedDataParallel, engine_group_of
from gradbuf.integrations import _frameworks, _routing, _saving
from gradbuf.optim._interface import gradients_of, is_sharded

_frameworks.require("accelerate", (1, 16), (2,), "accelerate")

import accelerate  # noqa: E402
from accelerate.optimizer import AcceleratedOptimizer  # noqa: E402
from accelerate.utils import OPTIMIZER_NAME, DynamoBackend, compile_regions  # noqa: E402

__all__ = ["Accelerator"]

_PREPARED = "_is_accelerate_prepared"
# Each with the arguments and the environment variable that ask for it.
_OTHER_ENGINES = {
    "DeepSpeed": (("deepspeed_plugin", "deepspeed_plugins"), "ACCELERATE_USE_DEEPSPEED"),
    "FSDP": (("fsdp_plugin",), "ACCELERATE_USE_FSDP"),
    "Megatron-LM": (("megatron_lm_plugin",), "ACCELERATE_USE_MEGATRON_LM"),
    "tensor parallelism": (("torch_tp_plugin",), ""),
}


def _refusal(option: str, remedy: str = "Turn it off, or use the stock class.") -> ValueError:
    return ValueError(f"gradbuf: {option} is not supported. {remedy}")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


def _check_arguments(**arguments: Any) -> None:
    """This comes before Accelerate sees them, since it records a plugin in the environment."""
    for name, (keywords, variable) in _OTHER_ENGINES.items():
        if _is_set(variable) or any(arguments.get(keyword) is not None for keyword in keywords):
            raise _refusal(name)
    if (arguments.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")) == "fp8":
        raise _refusal("fp8 mixed precision")
    _check_parallelism(arguments.get("parallelism_config"))


def _check_parallelism(config: Any) -> None:
    if config is not None and config.total_size != config.dp_replicate_size:
        raise _refusal("a parallelism_config with any size but dp_replicate_size")


def _wrapper_in(model: nn.Module) -> DistributedDataParallel | None:
    """Looks through torch.compile(), whole or regional."""
    if not isinstance(model, nn.parallel.DistributedDataParallel) or "_orig_mod" in vars(model):
        model = getattr(model, "_orig_mod", model)
    if isinstance(model, DistributedDataParallel):
        return model
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        raise _refusal(f"a model in torch's {type(model).__name__}", "Pass its .module.")
    return None


def _bare(optimizer: Optimizer) -> Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _file_name(number: int) -> str:
    return f"{OPTIMIZER_NAME}_{number}.bin" if number else f"{OPTIMIZER_NAME}.bin"


class _Unfinished:
    """Stands in for an optimizer whose file is replaced afterwards.

    The model's file is new by then, so after a kill it must not load beside an older optimizer's.
    """

    def state_dict(self) -> dict[str, Any]:
        return {"gradbuf": "The save of this checkpoint did not finish."}


class _PreparedOptimizer(AcceleratedOptimizer):
    """What prepare() returns for one of gradbuf's optimizers."""

    _save: _saving.Save | None = None

    @property
    def step_was_skipped(self) -> bool:
        # Accelerate would go by whether step() was called, and ours decides inside step().
        return self.optimizer.step_skipped

    def state_dict(self) -> dict[str, Any]:
        if self._save is None:
            return super().state_dict()
        saved = self._save.state_dict(self.optimizer)
        return saved | {"state": dict(saved["state"])}

    def grad_norms(self) -> dict[torch.Tensor, torch.Tensor]:
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        return self.optimizer.grad_norms()


class Accelerator(accelerate.Accelerator):
    """Takes Accelerate's arguments.

    Args:
        gradbuf_kwargs: keywords for gradbuf.DistributedDataParallel. They take precedence over a
            DistributedDataParallelKwargs.
    """

    # Set by the Trainer. In a loop of the user's, anything may come between clipping and the step.
    _step_follows_clipping = False
    _optimizers: list[Any]

    def __init__(
        self, *args: Any, gradbuf_kwargs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        signature = inspect.signature(accelerate.Accelerator)
        _check_arguments(**signature.bind(*args, **kwargs).arguments)
        super().__init__(*args, **kwargs)
        self._set_up(gradbuf_kwargs)

    def _set_up(self, gradbuf_kwargs: Mapping[str, Any] | None) -> None:
        if self.distributed_type.value not in ("NO", "MULTI_CPU", "MULTI_GPU"):
            raise _refusal(f"the distributed type {self.distributed_type.value}")
        _check_parallelism(self.parallelism_config)
        if dist.is_initialized() and dist.get_world_size() != self.num_processes:
            raise RuntimeError(
                f"gradbuf: the process group has {dist.get_world_size()} ranks, and Accelerate "
                f"counts {self.num_processes}. On CPUs, pass cpu=True, or use_cpu=True to "
                "TrainingArguments."
            )
        self._gradbuf_kwargs = dict(gradbuf_kwargs or {})
        inspect.signature(DistributedDataParallel).bind(None, **self._gradbuf_kwargs)
        # A wrapper that nobody holds stops reducing. Each is kept with the parameters it has.
        self._wrappers: dict[nn.Module, tuple[DistributedDataParallel, list[int]]] = {}
        self.scaler = self.scaler

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return self.__dict__["scaler"]

    @scaler.setter
    def scaler(self, scaler: torch.amp.GradScaler | None) -> None:
        self.__dict__["scaler"] = scaler and _routing.FrameworkScaler.replacing(scaler)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        wrapper = _wrapper_in(model)
        frozen = not any(param.requires_grad for param in model.parameters())
        if wrapper is None and (evaluation_mode or frozen):
            return super().prepare_model(model, device_placement, evaluation_mode=True)

        module = model if wrapper is None else wrapper.module
        if module not in self._models:
            if wrapper is not None and _PREPARED in vars(wrapper):
                self._models.append(module)
            else:
                self._place_and_autocast(module, device_placement)
        if wrapper is None:
            model = wrapper = self._wrap(module)
        self._wrappers[module] = (wrapper, list(map(id, module.parameters())))
        vars(wrapper)[_PREPARED] = True
        self._place_optimizer_state()

        plugin = self.state.dynamo_plugin
        if plugin.backend != DynamoBackend.NO and model is wrapper:
            compiler: Any = compile_regions if plugin.use_regional_compilation else torch.compile
            return compiler(wrapper, **plugin.to_kwargs())
        return model

    def _place_and_autocast(self, module: nn.Module, device_placement: bool | None) -> None:
        marked = hasattr(module, _PREPARED)
        super().prepare_model(module, device_placement, evaluation_mode=True)
        # A stock Accelerator would take the mark to mean that the module needs no wrapper.
        if not marked and hasattr(module, _PREPARED):
            delattr(module, _PREPARED)

    def _wrap(self, module: nn.Module) -> DistributedDataParallel:
        if module in self._wrappers:
            wrapper, params = self._wrappers[module]
            if not engine_group_of(wrapper).closed and params == list(map(id, module.parameters())):
                return wrapper
        handler = self.ddp_handler
        kwargs = {} if handler is None else handler.to_kwargs()
        if self.multi_device and not _is_set("ACCELERATE_BYPASS_DEVICE_MAP"):
            kwargs["device_ids"] = [self.device]
        wrapper = DistributedDataParallel(module, **kwargs | self._gradbuf_kwargs)
        if handler is not None and self.use_distributed:
            handler.register_comm_hook(wrapper)
        return wrapper

    def prepare_optimizer(
        self, optimizer: Optimizer, device_placement: bool | None = None
    ) -> Optimizer:
        bare = _bare(optimizer)
        if type(bare).__name__ in ("Lomo", "AdaLomo"):
            raise _refusal(f"{type(bare).__name__}, which steps inside backward,")
        for prepared in self._optimizers:
            if _bare(prepared) is bare:
                return prepared
        if gradients_of(bare) is None:
            return super().prepare_optimizer(optimizer, device_placement)
        if not (isinstance(optimizer, _PreparedOptimizer) and optimizer.scaler is self.scaler):
            optimizer = _PreparedOptimizer(bare, device_placement=False, scaler=self.scaler)
        self._optimizers.append(optimizer)
        self._place_optimizer_state()
        return optimizer

    def _bare_optimizers(self) -> list[Optimizer]:
        return list(map(_bare, self._optimizers))

    def _place_optimizer_state(self) -> None:
        """State that was loaded before the model moved follows it."""
        for gradients in _routing.ours(self._bare_optimizers()):
            optimizer, offload = gradients.binding.optimizer, gradients.binding.offload
            # Offloading is each rank's own, and a load after wrapping is collective.
            homes = offload.homes()
            if any(
                homes.get(id(value), value.device) != param.device
                for param, state in optimizer.state.items()
                for value in state.values()
                if torch.is_tensor(value) and value.ndim > 0
            ):
                optimizer.load_state_dict(optimizer.state_dict())

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        super().backward(_routing.scale_loss(self._bare_optimizers(), loss), **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        super().unscale_gradients(optimizer)
        chosen = self._optimizers if optimizer is None else optimizer
        chosen = chosen if isinstance(chosen, (list, tuple)) else [chosen]
        for gradients in _routing.ours(map(_bare, chosen)):
            # Sharded gradients cannot be read, so their step unscales them.
            if gradients.scale.enabled and not gradients.sharded:
                gradients.unscale()

    def clip_grad_norm_(
        self, parameters: _routing.Parameters, max_norm: float, norm_type: float = 2
    ) -> torch.Tensor | None:
        optimizers = self._bare_optimizers()
        if not _routing.ours(optimizers):
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        with _routing.clipping(optimizers, self._step_follows_clipping):
            self.unscale_gradients()
            return _routing.clip_by_norm(optimizers, parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: _routing.Parameters, clip_value: float) -> None:
        with _routing.clipping(self._bare_optimizers()):
            self.unscale_gradients()
            _routing.clip_by_value(self._bare_optimizers(), parameters, clip_value)

    @contextlib.contextmanager
    def _saving_optimizers(self) -> Iterator[_saving.Save]:
        """Collective. Inside, state_dict() of a sharded optimizer gathers the whole state."""
        sharded = [prepared for prepared in self._optimizers if is_sharded(prepared.optimizer)]
        with _saving.Save() as save:
            try:
                for prepared in sharded:
                    save.state_dict(prepared.optimizer)
                    prepared._save = save
                yield save
            finally:
                for prepared in sharded:
                    prepared._save = None

    @contextlib.contextmanager
    def _standing_in(self, stand_ins: list[Any], write: Callable[[str], None]) -> Iterator[None]:
        """save_state() takes them for the optimizers, and gives `write` the folder after its hooks.

        It lists the optimizers before it calls the hooks, so those find the real ones.
        """
        optimizers, self._optimizers = self._optimizers, stand_ins
        hooks, first, last = self._save_model_state_pre_hook, object(), object()
        hooks[first] = lambda *_: setattr(self, "_optimizers", optimizers)
        hooks.move_to_end(first, last=False)
        hooks[last] = lambda models, weights, folder: write(folder)
        try:
            yield
        finally:
            self._optimizers = optimizers
            del hooks[first], hooks[last]

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        sharded = {n: bare for n, bare in enumerate(self._bare_optimizers()) if is_sharded(bare)}
        stand_ins = [_Unfinished() if n in sharded else o for n, o in enumerate(self._optimizers)]
        on_each_node = self.project_configuration.save_on_each_node
        writes = self.is_local_main_process if on_each_node else self.is_main_process

        def write(folder: str) -> None:
            for number, optimizer in sharded.items():
                file = Path(folder, _file_name(number)) if writes else None
                drafts.enter_context(save.writing(save.state_dict(optimizer), file))

        with (
            self._saving_optimizers() as save,
            contextlib.ExitStack() as drafts,
            self._standing_in(stand_ins, write),
        ):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        ours = (n for n, bare in enumerate(self._bare_optimizers()) if gradients_of(bare))
        with _saving.mapping(list(map(_file_name, ours))):
            super().load_state(*args, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        self._wrappers = {}
        return super().free_memory(*objects)
