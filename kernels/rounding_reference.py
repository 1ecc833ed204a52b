"""Stochastic rounding to bf16 in plain PyTorch, which the kernels match bit for bit.

The random bits are a function of the step count, the parameter's key and the element's index in the
whole parameter. So they need no state, and do not depend on which rank holds the element.
"""

from typing import NamedTuple

import torch

# Both are odd, and below 2^31, so that a product with 32 bits fits an int64.
STRIDE, FACTOR = 0x61C88647, 0x7FEB352D
LARGEST = torch.finfo(torch.bfloat16).max
_WORD = 2**32 - 1


class Rounding(NamedTuple):
    """Where the random bits of a launch's tensors come from."""

    keys: torch.Tensor
    """For each tensor, in int64: its index in `steps`, its parameter's key of 32 bits, and the
    index of its first element in that parameter."""
    steps: torch.Tensor
    """fp32, with this step counted."""


def _scramble(bits: torch.Tensor) -> torch.Tensor:
    """One to one on 32 bits. With a single product, neighbouring elements would err together."""
    bits = bits & _WORD
    bits = (bits ^ bits >> 16) * FACTOR & _WORD
    return (bits ^ bits >> 15) * FACTOR & _WORD


def noise(rounding: Rounding, row: int, like: torch.Tensor) -> torch.Tensor:
    """32 bits in an int64 for each element of the dense `like`, counted in memory order."""
    position, key, first = rounding.keys[row].split(1)
    seed = _scramble(_scramble(key + rounding.steps.index_select(0, position).long() * STRIDE))
    indices = (first + torch.arange(like.numel(), device=like.device)) & _WORD
    return _scramble(seed + indices * STRIDE).as_strided(like.shape, like.stride())


def rounded(value: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Returns fp32 that bf16 holds exactly. `noise` has 16 bits, and `value` no signalling NaN.

    From the largest bf16 on, it cuts off: a carry would make a finite value infinite, and a NaN 0.
    """
    carried = value.view(torch.int32) + (noise * (value.abs() < LARGEST)).int()
    return (carried & -(2**16)).view(torch.float32)
