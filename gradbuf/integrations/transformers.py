"""The transformers Trainer, with gradbuf's wrapper in place of torch's. See docs/huggingface.md."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from gradbuf.integrations import _frameworks, _routing, _saving
from gradbuf.optim._interface import gradients_of, is_sharded

_frameworks.require("transformers", (5, 27), (6,), "transformers")
_frameworks.require("accelerate", (1, 16), (2,), "transformers")

import accelerate  # noqa: E402
import transformers  # noqa: E402
from transformers.trainer import OPTIMIZER_NAME  # noqa: E402

from gradbuf.integrations.accelerate import (  # noqa: E402
    Accelerator,
    _bare,
    _check_arguments,
    _refusal,
    _Unfinished,
    _wrapper_in,
)

__all__ = ["Trainer"]


def _check_training_arguments(args: Any) -> None:
    _check_arguments(
        deepspeed_plugin=args.deepspeed or args.deepspeed_plugin,
        fsdp_plugin=args.fsdp or None,
        mixed_precision=args.mixed_precision,
        parallelism_config=args.parallelism_config,
    )
    optim = getattr(args.optim, "value", args.optim)
    if "lomo" in optim or "layerwise" in optim:
        raise _refusal(f"optim='{optim}', which steps inside backward,")
    if args.n_gpu > 1:
        raise _refusal(
            "nn.DataParallel, which Trainer uses when one process sees several GPUs,",
            "Launch with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU.",
        )


def _bases_take(cls: type, keyword: str) -> bool:
    """Whether it would get through the constructors that follow ours, to one that names it."""
    for base in cls.__mro__[cls.__mro__.index(Trainer) + 1 :]:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters
            if keyword in parameters:
                return True
            if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
                break
    return False


class Trainer(transformers.Trainer):
    """Takes the Trainer's arguments. For a subclass of it, write `class Mine(Trainer, Theirs)`.

    Args:
        gradbuf_kwargs: keywords for gradbuf.DistributedDataParallel. They take precedence over the
            `ddp_*` training arguments.
    """

    optimizer: Any

    def __init__(
        self, *args: Any, gradbuf_kwargs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._gradbuf_kwargs = gradbuf_kwargs
        keyword = "optimizer_cls_and_kwargs"
        withheld = None if _bases_take(type(self), keyword) else kwargs.pop(keyword, None)
        super().__init__(*args, **kwargs)
        if withheld is not None:
            if self.optimizer is not None:
                raise RuntimeError(f"gradbuf: pass `optimizers` or `{keyword}`, not both.")
            self.optimizer_cls_and_kwargs = withheld

    def create_accelerator_and_postprocess(self) -> None:
        _check_training_arguments(self.args)
        if getattr(self.model, "is_distributed_loading_by_transformers", False):
            raise _refusal("a model that was loaded with a DistributedConfig")
        super().create_accelerator_and_postprocess()
        # The Trainer names Accelerate's class in the middle of that method, and has by now handed
        # out the instance's bound methods. So the instance stays, and its class changes.
        if type(self.accelerator) is accelerate.Accelerator:
            self.accelerator.__class__ = Accelerator
            self.accelerator._set_up(self._gradbuf_kwargs)
        elif not isinstance(self.accelerator, Accelerator):
            raise _refusal(
                f"the accelerator {type(self.accelerator).__name__}",
                "Derive it from gradbuf.integrations.accelerate.Accelerator.",
            )

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        with self._before_the_step():
            return super()._clip_grad_norm(*args, **kwargs)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        with self._before_the_step():
            return super()._get_grad_norm(*args, **kwargs)

    @contextlib.contextmanager
    def _before_the_step(self) -> Iterator[None]:
        """Tells the accelerator if none of the user's code runs from here until the step."""
        listeners = self.callback_handler.callbacks
        self.accelerator._step_follows_clipping = (
            _routing.keeps(self, transformers.Trainer, "_run_epoch")
            and _routing.keeps(self, Trainer, "_clip_grad_norm", "_get_grad_norm")
            and all(
                _routing.keeps(listener, transformers.TrainerCallback, "on_pre_optimizer_step")
                for listener in listeners
            )
        )
        try:
            yield
        finally:
            self.accelerator._step_follows_clipping = False

    def _wrap_model(
        self, model: nn.Module, training: bool = True, dataloader: Any = None
    ) -> nn.Module:
        # evaluate() may leave a compiled model with no wrapper in `model_wrapped`, and the Trainer
        # prepares nothing but `self.model`.
        if training and _wrapper_in(model) is None:
            model = self.model
        return super()._wrap_model(model, training, dataloader)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        # Wrapping comes first, or a new optimizer would bind to an earlier Trainer's wrapper.
        if _wrapper_in(self.model_wrapped) is None:
            self.accelerator.prepare_model(self.model)
        model, loader = super()._prepare_for_training(*args, **kwargs)
        if _wrapper_in(model) is None:
            raise RuntimeError(
                "gradbuf: the Trainer did not wrap its model, so no gradient would be reduced. "
                "Either no parameter is trainable, or a subclass's _wrap_model() replaced it."
            )
        # A second train() keeps the wrapper, though the accelerator has been told to forget it.
        self.accelerator.prepare_model(model)
        optimizers = _routing.ours(self.accelerator._bare_optimizers())
        if self.args.enable_jit_checkpoint and any(own.sharded for own in optimizers):
            raise _refusal(
                "enable_jit_checkpoint with a sharded optimizer",
                "Each rank would save at its own moment, and the state takes all of them.",
            )
        return model, loader

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        prepared, optimizer = self.optimizer, _bare(self.optimizer)
        stock = _routing.keeps(super(), transformers.Trainer, "_save_optimizer_and_scheduler")
        with self.accelerator._saving_optimizers() as save:
            # Another base's way of saving may use the state on one rank, and at any point.
            if save.made_whole(wanted=not (stock and is_sharded(optimizer))):
                return super()._save_optimizer_and_scheduler(output_dir)
            try:
                self.optimizer = _Unfinished()
                with _saving.raising_together():
                    super()._save_optimizer_and_scheduler(output_dir)
            finally:
                self.optimizer = prepared
            file = Path(output_dir, OPTIMIZER_NAME) if self.args.should_save else None
            save.write(save.state_dict(optimizer), file)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with _saving.mapping([OPTIMIZER_NAME] if gradients_of(_bare(self.optimizer)) else []):
            super()._load_optimizer_and_scheduler(checkpoint)
