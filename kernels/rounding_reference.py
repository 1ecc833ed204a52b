"""Stochastic rounding to bf16 in plain PyTorch, which the kernels match bit for bit.

The random bits are a function of the step count, the parameter's key and the element's index in the
whole parameter. So they need no state, and do not depend on which rank holds the element.

Element i gets the upper half of the 32 bits of a * i + b, where a and b are drawn anew for each
step, parameter and moment. That costs a CPU one addition. An element's bits are uniform, and
independent from step to step, which is what keeps its moments unbiased. Within a step, elements are
independent only in pairs.
"""

from typing import NamedTuple

import torch

# Odd, and below 2^31, so that a product with 32 bits fits an int64.
FACTOR = 0x7FEB352D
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
    bits = bits & _WORD
    bits = (bits ^ bits >> 16) * FACTOR & _WORD
    bits = (bits ^ bits >> 15) * FACTOR & _WORD
    return bits ^ bits >> 16


def noise(rounding: Rounding, row: int, like: torch.Tensor) -> list[torch.Tensor]:
    """For each moment, 16 bits for each element of the dense `like`, counted in memory order."""
    position, key, first = rounding.keys[row].split(1)
    seed = _scramble(key + _scramble(rounding.steps.index_select(0, position).long()))
    indices = (first + torch.arange(like.numel(), device=like.device)) & _WORD
    drawn = _scramble(seed + torch.arange(4, device=like.device)).view(2, 2)
    # As a signed number of 32 bits, `a` gives the same bits and cannot overflow an int64.
    counters = (((a - (a >> 31 << 32)) * indices + b) & _WORD for a, b in drawn)
    return [(own >> 16).as_strided(like.shape, like.stride()) for own in counters]


def rounded(value: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Returns fp32 that bf16 holds exactly. `noise` has 16 bits, and `value` no signalling NaN.

    From the largest bf16 on, it cuts off: a carry would make a finite value infinite, and a NaN 0.
    """
    carried = value.view(torch.int32) + (noise * (value.abs() < LARGEST)).int()
    return (carried & -(2**16)).view(torch.float32)
