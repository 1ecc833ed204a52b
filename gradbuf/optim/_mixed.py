"""Runs any optimizer of torch's on fp32 masters and `main_grad`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import optim

from gradbuf.kernels.reference import Op
from gradbuf.optim import _state
from gradbuf.optim._base import MainGradOptimizer, Options, Work
from gradbuf.optim._binding import Piece
from gradbuf.optim._scaler import LossScale
from gradbuf.optim._verdict import Tokens, Verdict

# These treat each element by itself, so a slice gets the update that the whole would.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)
# Per-element state of those optimizers and of Muon, whose shapes a load can therefore check.
_PER_ELEMENT = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", _state.MASTER)

_wrapped: weakref.WeakKeyDictionary[optim.Optimizer, weakref.ref[MixedPrecisionOptimizer]]
_wrapped = weakref.WeakKeyDictionary()


def _check_inner(inner: object, needs_elementwise: bool) -> None:
    name = type(inner).__name__
    if not isinstance(inner, optim.Optimizer):
        raise TypeError(f"gradbuf: MixedPrecisionOptimizer takes torch optimizers, not a {name}.")
    if isinstance(inner, MainGradOptimizer) or (inner in _wrapped and _wrapped[inner]()):
        raise ValueError(f"gradbuf: this {name} has fp32 masters already, so do not wrap it.")
    if isinstance(inner, (optim.LBFGS, optim.SparseAdam)) or name == "ZeroRedundancyOptimizer":
        raise ValueError(
            f"gradbuf: MixedPrecisionOptimizer cannot run {name}. It needs an optimizer that "
            "updates the tensors in its param_groups once, from dense gradients."
        )
    if needs_elementwise and type(inner) not in _ELEMENTWISE:
        raise ValueError(
            f"gradbuf: shard=True gives an optimizer flat slices, and {name} may need whole "
            "tensors. If it treats each element by itself, pass elementwise=True."
        )


def _refuse_direct_use(inner: optim.Optimizer, *_: object) -> None:
    outer = _wrapped[inner]()
    if outer is not None and not outer._lending:
        raise RuntimeError(
            "gradbuf: step, save and load through the MixedPrecisionOptimizer, not the "
            f"{type(inner).__name__} inside it."
        )


class MixedPrecisionOptimizer(MainGradOptimizer):
    """Megatron's way of stepping, around an optimizer that was built on the model's parameters.

    Several, such as Muon and AdamW, share one norm and one loss scale. The wrapper has their very
    groups, so a scheduler may be attached to either. The keywords are those of AdamW, and
    `elementwise` tells `shard` that an unknown optimizer treats each element by itself.
    """

    def __init__(
        self,
        optimizer: optim.Optimizer | Sequence[optim.Optimizer],
        *,
        max_grad_norm: float | None = None,
        loss_scale: LossScale = None,
        unused_as_zero: bool = False,
        shard: bool = False,
        overlap_gather: bool = False,
        elementwise: bool = False,
    ) -> None:
        self._inners = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        for inner in self._inners:
            _check_inner(inner, shard and not elementwise)
        self._group_owners: list[optim.Optimizer] = []
        groups = [(inner, group) for inner in self._inners for group in inner.param_groups]
        self._building = True
        super().__init__([group for _, group in groups], {})
        self._building = False
        self._group_owners = [inner for inner, _ in groups]
        self.defaults = self._inners[0].defaults
        self._configure(max_grad_norm, Options(loss_scale, unused_as_zero, shard, overlap_gather))
        self._set_up()
        for inner, group in groups:
            on_device = self._counters_on_device(group)
            for param in group["params"]:
                if state := inner.state.get(param):
                    self.state[param] = _state.converted(state, param, None, None, on_device, False)
        self._claim_inners()

    def _claim_inners(self) -> None:
        self._lending = False
        for inner in self._inners:
            # What is left belongs to no parameter, as a step count of the whole optimizer may.
            for param in self._params():
                inner.state.pop(param, None)
            inner.register_step_pre_hook(_refuse_direct_use)
            inner.register_state_dict_pre_hook(_refuse_direct_use)
            inner.register_load_state_dict_pre_hook(_refuse_direct_use)
            _wrapped[inner] = weakref.ref(self)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_inners", "_group_owners", "_building")
        return super().__getstate__() | {name: vars(self)[name] for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_inners()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """With several optimizers, the last gets the group."""
        if self._building:
            return super().add_param_group(param_group)
        inner = self._inners[-1]
        inner.add_param_group(param_group)
        group = inner.param_groups[-1]
        if not set(self._params()).isdisjoint(group["params"]):
            inner.param_groups.pop()
            raise ValueError("gradbuf: a parameter of the new group is in another group already.")
        self.param_groups.append(group)
        self._group_owners.append(inner)

    def _check_group(self, group: dict[str, Any], saved: dict[str, Any]) -> None:
        inner = self._group_owners[list(map(id, self.param_groups)).index(id(group))]
        decoupled = "decoupled_weight_decay"
        if saved.get("weight_decay") and saved.get(decoupled, group.get(decoupled)) != group.get(
            decoupled
        ):
            raise ValueError(
                f"gradbuf: the saved state has {decoupled}={saved[decoupled]}, so it is not this "
                f"{type(inner).__name__}'s."
            )
        optional = (*_state.IMPLEMENTATION, "maximize", decoupled)
        if missing := [key for key in inner.defaults if key not in (*saved, *optional)]:
            raise ValueError(
                f"gradbuf: the saved state has no '{missing[0]}', so it is not "
                f"{type(inner).__name__}'s."
            )

    def _shared_state(self) -> list[dict[Any, Any]]:
        states = (inner.state.items() for inner in self._inners)
        return [{key: value for key, value in s if not torch.is_tensor(key)} for s in states]

    def _restore_shared_state(self, states: list[dict[Any, Any]]) -> None:
        for inner, state in zip(self._inners, states, strict=False):
            inner.state.update(state)

    def _check_state(self, name: str, state: dict[Any, Any], shape: tuple[int, ...]) -> None:
        known = all(type(inner).__module__.startswith("torch.") for inner in self._inners)
        tensors = {key: value for key, value in state.items() if value is not None}
        _state.check_shapes(name, tensors, _PER_ELEMENT if known else [_state.MASTER], shape)

    @torch._disable_dynamo
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, tokens: Tokens = None
    ) -> tuple[bool, float | None, int | None]:
        """Returns (True, the norm, the number of zeros), or (False, None, None) if it skipped.

        The gradients are unscaled and clipped in place. On a GPU the host waits for the norm.
        """
        for inner in self._inners:
            pairs = zip(self.param_groups, self._group_owners, strict=True)
            ours = [id(group) for group, owner in pairs if owner is inner]
            if list(map(id, inner.param_groups)) != ours:
                raise RuntimeError(
                    "gradbuf: add groups through the MixedPrecisionOptimizer, not "
                    f"the {type(inner).__name__} inside it."
                )
        if closure is not None:
            with torch.enable_grad():
                closure()
        verdict = self._step(tokens)
        if not verdict.proceed:
            return False, None, None
        return True, float(verdict.norm), round(float(verdict.zeros))

    def _update(self, work: Work, verdict: Verdict) -> None:
        if not verdict.proceed:
            return
        pieces = [piece for _, piece in work]
        # Through `.data`, these writes do not look like a layer's.
        grads = [piece.grad.data for piece in pieces]
        if (factor := float(verdict.factor)) != 1:
            torch._foreach_mul_(grads, factor)
        masters = [self._master(piece) for piece in pieces]
        kernel = pieces[0].engine.backend.kernel
        narrow = [
            (m, p.weight) for m, p in zip(masters, pieces, strict=True) if p.weight.dtype != m.dtype
        ]
        # A weight that is not its master's cast has been loaded or edited since the last step.
        dense = [(master, _state.dense_weight(weight, master)) for master, weight in narrow]
        kernel.run([(master, weight, Op.MERGE.value, 1) for master, weight in dense])
        for master, grad in zip(masters, grads, strict=True):
            master.grad = grad
        try:
            with self._lend({p.param: m for p, m in zip(pieces, masters, strict=True)}):
                for inner in self._inners:
                    inner.step()
        finally:
            for master in masters:
                master.grad = None
        kernel.run([(master, weight, Op.CAST.value, 1) for master, weight in dense])
        for (_, weight), (_, written) in zip(narrow, dense, strict=True):
            if written is not weight:
                weight.copy_(written)

    def _master(self, piece: Piece) -> torch.Tensor:
        master = _state.master_of(piece, self.state[piece.param])
        return (piece.weight if master is None else master).detach().requires_grad_()

    @contextlib.contextmanager
    def _lend(self, masters: dict[torch.Tensor, torch.Tensor]) -> Iterator[None]:
        """Shows the optimizers masters in place of the parameters, for one step.

        At all other times their groups have the model's parameters, so that zero_grad() and a
        host's search for gradients work on either optimizer.
        """
        originals = [group["params"] for group in self.param_groups]
        for group, inner in zip(self.param_groups, self._group_owners, strict=True):
            for param in group["params"]:
                if param in masters:
                    state = self.state[param]
                    inner.state[masters[param]] = {
                        k: v for k, v in state.items() if k != _state.MASTER
                    }
            group["params"] = [masters.get(param, param) for param in group["params"]]
        self._lending = True
        try:
            yield
        finally:
            self._lending = False
            for group, inner, params in zip(
                self.param_groups, self._group_owners, originals, strict=True
            ):
                group["params"] = params
                for param in params:
                    if param in masters:
                        self.state[param].update(inner.state.pop(masters[param], {}))
