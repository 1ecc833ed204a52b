"""The `.grad` of a sharded parameter: it shows that there is a gradient, and can only be zeroed."""

from __future__ import annotations

from typing import Any

import torch

_aten = torch.ops.aten


class ShardedGrad(torch.Tensor):
    _parameter: str
    _buffered: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, parameter: str, values: torch.Tensor) -> ShardedGrad:
        grad = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, strides=values.stride(), dtype=values.dtype, device=values.device
        )
        grad._parameter = parameter
        grad._buffered = values
        return grad

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded gradient of '{self._parameter}'>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is _aten.detach.default:
            return cls(args[0]._parameter, args[0]._buffered)
        if func is _aten.zero_.default:
            args[0]._buffered.zero_()
            return args[0]
        if func is _aten._foreach_zero_.default:
            return func([grad._buffered if isinstance(grad, cls) else grad for grad in args[0]])
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        name = next(leaf._parameter for leaf in leaves if isinstance(leaf, cls))
        raise RuntimeError(
            f"gradbuf: the gradient of '{name}' is sharded, so this rank has only part of it and "
            f"its .grad can only be zeroed ({func} was called). To clip, give the optimizer "
            "max_grad_norm; to scale the loss, give it loss_scale; the norm is its grad_norm."
        )
