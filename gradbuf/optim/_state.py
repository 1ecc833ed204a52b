"""An optimizer's state for one parameter: whole or sliced, in memory and in a state_dict()."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from gradbuf import _C
from gradbuf._slices import Slice
from gradbuf.optim._binding import Piece

MASTER = "master_weight"
# The key, and the version, of what gradbuf adds to torch's state_dict().
EXTRAS = "gradbuf"
VERSION = 1
# Settings of a group that choose an implementation. They belong to the optimizer, not to the run.
IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
# Counters of torch's optimizers, which have the shape of a parameter that has no dimensions.
_COUNTERS = ("step", "mu_product", "eta", "mu")


def is_per_element(key: object, value: object, param: torch.Tensor, held: Slice | None) -> bool:
    shape = param.shape if held is None else (held.numel,)
    return torch.is_tensor(value) and key not in _COUNTERS and value.shape == shape


def fits(value: torch.Tensor | None, grad: torch.Tensor) -> bool:
    """Whether a kernel can take it beside the gradient."""
    return (
        value is not None
        and value.dtype is grad.dtype
        and value.shape == grad.shape
        and value.stride() == grad.stride()
        and value.device == grad.device
    )


def check_slice(name: str, held: Slice | None, wanted: Slice | None) -> None:
    if held not in (None, wanted):
        assert held is not None
        needed = "all of it" if wanted is None else f"elements {wanted.start} to {wanted.stop}"
        raise ValueError(
            f"gradbuf: the optimizer state of {name} is a slice, elements {held.start} to "
            f"{held.stop}, and this rank needs {needed}. To move between ranks or layouts, use "
            "gradbuf.save_checkpoint() or full_state_dict()."
        )


def converted(
    state: dict[Any, Any],
    param: torch.Tensor,
    held: Slice | None,
    wanted: Slice | None,
    counters_on_device: bool,
    copy: bool,
) -> dict[Any, Any]:
    """Returns the state in fp32 on the parameter's device, cut down to `wanted` if it is whole."""

    def moved(tensor: torch.Tensor, copy: bool = copy) -> torch.Tensor:
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(param.device, dtype, copy=copy)

    result = {}
    for key, value in state.items():
        if wanted is not None and held is None and is_per_element(key, value, param, None):
            result[key] = moved(wanted.cut(value), copy=True)
        elif key in _COUNTERS and torch.is_tensor(value) and not counters_on_device:
            result[key] = value.to("cpu", copy=copy)
        else:
            result[key] = tree_map_only(torch.Tensor, moved, value)
    return result


def laid_out(value: torch.Tensor, piece: Piece, key: str) -> torch.Tensor:
    """Returns a tensor that fits()."""
    grad = piece.grad
    if value.shape != grad.shape:
        raise ValueError(
            f"gradbuf: the optimizer's {key} for '{piece.name}' has shape {tuple(value.shape)}, "
            f"and must have {tuple(grad.shape)}."
        )
    return _C.prefer_huge_pages(grad.new_empty_strided(grad.shape, grad.stride())).copy_(value)


def gathered(value: torch.Tensor, piece: Piece) -> torch.Tensor:
    """Collective. Returns the whole of a sliced tensor."""
    assert piece.slice is not None
    flat = value.new_zeros(piece.param.numel(), device=piece.param.device)
    flat[piece.slice.start : piece.slice.stop] = value
    sequencer = piece.engine.channel.sequencer
    # Adding zeros to the bits changes none of them.
    sequencer.wait(sequencer.sum(flat.view(torch.uint8)))
    return piece.slice.reshape(flat)


def check_shapes(
    name: str, state: dict[Any, Any], keys: Iterable[str], shape: tuple[int, ...]
) -> None:
    for key in keys:
        if key in state and getattr(state[key], "shape", None) != shape:
            found = tuple(state[key].shape) if torch.is_tensor(state[key]) else state[key]
            raise ValueError(
                f"gradbuf: the saved {key} of {name} has shape {found!r}, and must have {shape}."
            )
