"""Routes a framework's clipping and loss scaling to gradbuf's optimizers.

Frameworks do both through `.grad`, which a sharded parameter cannot show. Everything here is
collective where one of gradbuf's optimizers is involved, and as torch's own otherwise.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from gradbuf import _torch
from gradbuf._engine import Engine, owner_of
from gradbuf._torch import dtensors
from gradbuf.kernels.decision_reference import Outcome, clip_factor
from gradbuf.optim._interface import StepGradients, gradients_of

Parameters = torch.Tensor | Iterable[torch.Tensor]


def ours(optimizers: Iterable[Optimizer]) -> list[StepGradients]:
    """The gradients of each optimizer that is gradbuf's."""
    return list(filter(None, map(gradients_of, optimizers)))


@contextlib.contextmanager
def clipping(optimizers: Iterable[Optimizer], step_follows: bool = False) -> Iterator[None]:
    """Around one call of a framework's that unscales and clips, so that the ranks meet once in it.

    `step_follows`: no code of the user's runs between that call and the step, which need not wait.
    """
    with contextlib.ExitStack() as stack:
        for gradients in ours(optimizers):
            stack.enter_context(gradients.undisturbed(step_follows))
        yield


def keeps(instance: object, base: type, *methods: str) -> bool:
    """Whether nobody has overridden these methods of `base`."""
    own = (getattr(getattr(instance, name, None), "__func__", None) for name in methods)
    return all(
        method is getattr(base, name, ...) for method, name in zip(own, methods, strict=True)
    )


def _trainable(params: Parameters) -> list[torch.Tensor]:
    listed = [params] if isinstance(params, torch.Tensor) else params
    return [param for param in listed if param.requires_grad or param.grad is not None]


def _stepping(optimizers: Iterable[Optimizer], params: list[torch.Tensor]) -> list[StepGradients]:
    wanted = set(map(id, params))
    return [g for g in ours(optimizers) if not wanted.isdisjoint(map(id, g.binding.params()))]


def _true_gradients(
    stepping: list[StepGradients], params: list[torch.Tensor]
) -> dict[Engine | None, list[torch.Tensor]]:
    """This rank's shards by their engine, and whole gradients under None."""
    for gradients in stepping:
        gradients.apply_deferred_clip()
        gradients.unscale()
    found: dict[Engine | None, list[torch.Tensor]] = collections.defaultdict(list)
    for param in params:
        engine = owner_of(param)
        # A `.grad` from before the optimizer met its wrapper looks whole, and is a shard too.
        if param.grad is not None and engine is not None and engine.reducer.sharded:
            found[engine].append(engine.buffer.owned[engine.slots[id(param)]].data)
        elif param.grad is not None:
            found[None].append(dtensors.local_of(param.grad))
    return found


def _partial_norms(engine: Engine | None, grads: list[torch.Tensor], order: float) -> torch.Tensor:
    """One for whole gradients, and for shards one for each rank."""
    if engine is None:
        return torch.nn.utils.get_total_norm(grads, order).float().reshape(1)
    norms = grads[0].new_zeros(engine.comm.world)
    if filled := [shard for shard in grads if shard.numel() > 0]:
        norms[engine.comm.rank] = torch.nn.utils.get_total_norm(filled, order)
    return engine.comm.sum(norms)


def _split_across_ranks(params: list[torch.Tensor]) -> bool:
    settings = (engine.settings for engine in filter(None, set(map(owner_of, params))))
    return any(s.position.splits_model or s.position.expert[1] > 1 for s in settings)


@torch.no_grad()
def clip_by_norm(
    optimizers: Iterable[Optimizer],
    params: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    *,
    return_norm: bool = True,
) -> torch.Tensor | None:
    """torch's clip_grad_norm_(). A FrameworkScaler must have had its unscale_() call.

    Without `return_norm`, clipping all of one sharded optimizer's parameters by their L2 norm is
    left to its step, where it costs nothing. Only that case returns None.
    """
    params = _trainable(params)
    stepping = _stepping(optimizers, params)
    split = _split_across_ranks(params)
    if len(stepping) == 1 and float(norm_type) == 2:
        only = stepping[0]
        whole = set(map(id, _trainable(only.binding.params()))) == set(map(id, params))
        if whole and only.sharded and not return_norm:
            only.defer_clip(float(max_norm))
            return None
        if whole and (only.sharded or split):
            only.apply_deferred_clip()
            return only.clip(float(max_norm))
    if split:
        raise ValueError(
            "gradbuf: this model is split across ranks, so each rank would clip by another norm. "
            "Use one of gradbuf's optimizers, and clip all of its parameters by their L2 norm."
        )

    gradients = _true_gradients(stepping, params)
    if set(gradients) <= {None}:
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type)
    if not float(norm_type) > 0:
        raise ValueError(f"gradbuf: sharded gradients need a norm_type above 0, not {norm_type}.")
    parts = [_partial_norms(engine, grads, norm_type) for engine, grads in gradients.items()]
    norm = torch.linalg.vector_norm(torch.cat(parts), float(norm_type))
    for grads in gradients.values():
        _torch.foreach_mul_(grads, clip_factor(norm, max_norm))
    return norm


@torch.no_grad()
def clip_by_value(optimizers: Iterable[Optimizer], params: Parameters, limit: float) -> None:
    """torch's clip_grad_value_(). A FrameworkScaler must have had its unscale_() call."""
    params = _trainable(params)
    stepping = _stepping(optimizers, params)
    if not stepping:
        return torch.nn.utils.clip_grad_value_(params, limit)
    for grads in _true_gradients(stepping, params).values():
        for grad in grads:
            # An infinity stays, since it is how the step learns of an overflow.
            grad.copy_(torch.where(grad.isinf(), grad, grad.clamp(-limit, limit)))


def scale_loss(optimizers: Iterable[Optimizer], loss: torch.Tensor) -> torch.Tensor:
    """Applies an optimizer's own `loss_scale`, for a framework that calls backward itself."""
    optimizers = list(optimizers)
    scaling = [gradients for gradients in ours(optimizers) if gradients.scale.enabled]
    if scaling and len(optimizers) > 1:
        raise ValueError(
            "gradbuf: an optimizer has a loss_scale, and with several optimizers the framework "
            "cannot tell which losses are its own. Leave loss_scale out, and use the framework's "
            "fp16 mixed precision."
        )
    return scaling[0].scale_for_framework(loss) if scaling else loss


class FrameworkScaler(torch.amp.GradScaler):
    """A framework's GradScaler. gradbuf's optimizers use its scale, and report overflows."""

    @staticmethod
    def replacing(scaler: torch.amp.GradScaler) -> FrameworkScaler:
        if isinstance(scaler, FrameworkScaler):
            return scaler
        if type(scaler).step is not torch.amp.GradScaler.step:
            raise ValueError(
                f"gradbuf: the loss scaler {type(scaler).__name__} is not supported. Use "
                "torch.amp.GradScaler."
            )
        routed = FrameworkScaler.__new__(FrameworkScaler)
        vars(routed).update(vars(scaler))
        return routed

    def _hand_scale_to(self, gradients: StepGradients, call: str) -> dict[str, Any]:
        if gradients.scale.enabled:
            raise ValueError(
                "gradbuf: the framework scales the loss for fp16, and the optimizer has a "
                "loss_scale too. Leave the optimizer's out."
            )
        if self._scale is None and not any(seen.backwards for seen in gradients.counts()):
            # This rank has had no loss to scale, and the others are waiting for it.
            self._lazy_init_scale_growth_tracker(gradients.binding.params()[0].device)
        scale, _ = self._check_scale_growth_tracker(call)
        state = self._per_optimizer_states[id(gradients.binding.optimizer)]
        if state["stage"] is OptState.STEPPED:
            raise RuntimeError(f"gradbuf: {call}() came after step() with no update() between.")
        # At every call, since zero_grad() drops the scale.
        gradients.use_framework_scale(scale)
        return state

    def unscale_(self, optimizer: Optimizer) -> None:
        if not self._enabled or (gradients := gradients_of(optimizer)) is None:
            return super().unscale_(optimizer)
        self._hand_scale_to(gradients, "unscale_").update(stage=OptState.UNSCALED, ours=optimizer)
        # Sharded gradients cannot be read, so the step may as well unscale them for free.
        if not gradients.sharded:
            gradients.unscale()

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._enabled or (gradients := gradients_of(optimizer)) is None:
            return super().step(optimizer, *args, **kwargs)
        if any(args) or kwargs.get("closure") is not None:
            raise RuntimeError("gradbuf: a closure is not possible with a GradScaler.")
        state = self._hand_scale_to(gradients, "step")
        result = optimizer.step(*args, **kwargs)
        assert gradients.last is not None
        overflowed = gradients.last.outcome[Outcome.OVERFLOWED].float()
        state.update(stage=OptState.STEPPED, found_inf_per_device={overflowed.device: overflowed})
        return result

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        states = list(self._per_optimizer_states.values()) if self._enabled else []
        unstepped = [s for s in states if "ours" in s and s["stage"] is OptState.UNSCALED]
        for state in unstepped:
            gradients = gradients_of(state["ours"])
            if gradients is None or not gradients.has_framework_scale():
                continue
            # The scale is about to change, and no step has said whether they overflowed.
            gradients.unscale()
            if gradients.present() or gradients.follows_abort():
                overflowed = gradients.norm().isfinite().logical_not().float()
                state["found_inf_per_device"] = {overflowed.device: overflowed}
        if unstepped and new_scale is None and not any(s["found_inf_per_device"] for s in states):
            raise RuntimeError(
                "gradbuf: the gradients were zeroed with no step(), so update() cannot tell "
                "whether they overflowed. Call update() before zero_grad()."
            )
        super().update(new_scale)
