"""Tensors in an optimizer's state, which may be of a class of its own, as quantized ones are."""

from __future__ import annotations

import zlib

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass


def is_opaque(value: object) -> bool:
    """Such a tensor is more than its elements, so it is never cut, joined or laid out anew."""
    return isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter)


def moved(tensor: torch.Tensor, device: torch.device | str, *, copy: bool) -> torch.Tensor:
    if is_traceable_wrapper_subclass(tensor):
        # Its own to() may share the tensors inside, whatever `copy` says.
        return transform_subclass(tensor, lambda _, inner: moved(inner, device, copy=copy))
    return tensor.detach().to(device, copy=copy)


def checksum(tensor: torch.Tensor) -> tuple[tuple[int, ...], int]:
    raw = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8)
    return tuple(tensor.shape), zlib.crc32(raw.numpy().data)
