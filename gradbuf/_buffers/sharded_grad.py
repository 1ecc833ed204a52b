"""The `.grad` of a sharded parameter: it can be zeroed, scaled and added to, but not read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from gradbuf import _torch

_Grad = TypeVar("_Grad", bound="ShardedGrad")

_aten = torch.ops.aten
_ZERO = (_aten.zero_.default, _aten._foreach_zero_.default)
_ZERO_BY_NUMBER = (_aten.fill_.Scalar, _aten.mul_.Scalar, _aten.mul_.Tensor)
# Each with its form for a single tensor.
SCALE = {
    **dict.fromkeys((_aten.mul_, _aten._foreach_mul_), _aten.mul_),
    **dict.fromkeys((_aten.div_, _aten._foreach_div_), _aten.div_),
}
ADD = {
    **dict.fromkeys((_aten.add_, _aten._foreach_add_), _aten.add_),
    **dict.fromkeys((_aten.sub_, _aten._foreach_sub_), _aten.sub_),
}


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


class ShardedGrad(torch.Tensor):
    _parameter: str
    # The buffer's view or, after detach(), the original ShardedGrad, which then counts as kept.
    _source: torch.Tensor
    # Makes the buffer hold this rank's own sums, in place of a shard of the mean.
    _resume_local_sums: Callable[[], None]

    __torch_function__ = _torch.disabled_torch_function

    def __new__(
        cls: type[_Grad],
        parameter: str,
        values: torch.Tensor,
        resume_local_sums: Callable[[], None],
    ) -> _Grad:
        grad = _torch.make_wrapper_subclass(
            cls, values.shape, strides=values.stride(), dtype=values.dtype, device=values.device
        )
        grad._parameter = parameter
        grad._source = values
        grad._resume_local_sums = resume_local_sums
        return grad

    @property
    def _buffered(self) -> torch.Tensor:
        return self._source._buffered if isinstance(self._source, ShardedGrad) else self._source

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded gradient of '{self._parameter}'>"

    def retire(self) -> None:
        """Cuts it off from the buffer."""
        self._source = torch.empty(0)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # torch would take the assignment without asking us. Module.to() assigns what it read.
        if not (isinstance(value, ShardedGrad) and value._buffered is self._buffered):
            raise self._refusal("its .data was assigned")

    def tolist(self) -> NoReturn:
        raise self._refusal("tolist() was called")

    def _refusal(self, event: str) -> RuntimeError:
        return RuntimeError(
            f"gradbuf: the gradient of '{self._parameter}' is sharded, so this rank has only part "
            f"of it. Its .grad can only be zeroed, scaled or added to, in place ({event}). To "
            "clip, give the optimizer max_grad_norm; to scale the loss, give it loss_scale; the "
            "norm is its grad_norm, and each parameter's is in its grad_norms()."
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _aten.detach.default:
            return cls(args[0]._parameter, args[0], args[0]._resume_local_sums)
        if func is _aten.zeros_like.default:
            like = torch.empty(args[0].shape, dtype=args[0].dtype, device=args[0].device)
            return func(like, **kwargs)
        by_zero = len(args) == 2 and isinstance(args[1], (int, float)) and args[1] == 0
        zeroes = func in _ZERO or (by_zero and func in _ZERO_BY_NUMBER)
        operands = listed(args[1]) if len(args) > 1 else []
        scales = func.overloadpacket in SCALE and kwargs.get("rounding_mode") is None
        scales = scales and all(not torch.is_tensor(x) or x.numel() == 1 for x in operands)
        reads_shard = any(isinstance(operand, ShardedGrad) for operand in operands)
        if (zeroes or scales or func.overloadpacket in ADD) and not reads_shard:
            cls.edit(func, args, kwargs, zeroes)
            return None if isinstance(args[0], (list, tuple)) else args[0]
        leaves = _torch.tree_leaves((args, kwargs))
        raise next(leaf for leaf in leaves if isinstance(leaf, cls))._refusal(f"{func} was called")

    @classmethod
    def edit(cls, func: Any, args: Any, kwargs: Any, zeroes: bool) -> None:
        """Applies an operation that zeroes, scales or adds to its first argument."""
        targets = listed(args[0])
        # What is added may differ between the ranks, so another sync must average it.
        for grad in targets if func.overloadpacket in ADD else ():
            if isinstance(grad, cls):
                grad._resume_local_sums()
        buffered = [grad._buffered if isinstance(grad, cls) else grad for grad in targets]
        if zeroes:
            _aten._foreach_zero_(buffered)
        else:
            func(
                buffered if isinstance(args[0], (list, tuple)) else buffered[0], *args[1:], **kwargs
            )
