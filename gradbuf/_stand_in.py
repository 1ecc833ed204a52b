"""The `.grad` of a sharded parameter: it shows that there is a gradient, and can only be zeroed."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

_aten = torch.ops.aten
_ZERO_BY_NUMBER = (_aten.fill_.Scalar, _aten.mul_.Scalar, _aten.mul_.Tensor)


class ShardedGrad(torch.Tensor):
    _parameter: str
    # An alias holds the stand-in that it came from, which then counts as kept.
    _source: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, parameter: str, values: torch.Tensor) -> ShardedGrad:
        grad = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, strides=values.stride(), dtype=values.dtype, device=values.device
        )
        grad._parameter = parameter
        grad._source = values
        return grad

    @property
    def _buffered(self) -> torch.Tensor:
        return self._source._buffered if isinstance(self._source, ShardedGrad) else self._source

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded gradient of '{self._parameter}'>"

    def retire(self) -> torch.Tensor:
        """Cuts it off from the buffer, and returns what it stood for."""
        values, self._source = self._source, torch.empty(0)
        return values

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
            f"of it and its .grad can only be zeroed ({event}). To clip, give the optimizer "
            "max_grad_norm; to scale the loss, give it loss_scale; the norm is its grad_norm."
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is _aten.detach.default:
            return cls(args[0]._parameter, args[0])
        if func is _aten.zeros_like.default:
            return func(
                torch.empty(args[0].shape, dtype=args[0].dtype, device=args[0].device),
                **(kwargs or {}),
            )
        by_zero = len(args) == 2 and isinstance(args[1], (int, float)) and args[1] == 0
        if func is _aten.zero_.default or (by_zero and func in _ZERO_BY_NUMBER):
            args[0]._buffered.zero_()
            return args[0]
        if func is _aten._foreach_zero_.default:
            return func([grad._buffered if isinstance(grad, cls) else grad for grad in args[0]])
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        raise next(leaf for leaf in leaves if isinstance(leaf, cls))._refusal(f"{func} was called")
