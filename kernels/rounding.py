"""Stochastic rounding to bf16 for the Triton kernels. rounding_reference.py defines it."""

import triton
import triton.language as tl

from gradbuf.kernels import rounding_reference

_FACTOR = tl.constexpr(rounding_reference.FACTOR)
_LARGEST = tl.constexpr(rounding_reference.LARGEST)


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    mixed = (bits ^ (bits >> 16)) * _FACTOR
    mixed = (mixed ^ (mixed >> 15)) * _FACTOR
    return mixed ^ (mixed >> 16)


@triton.jit
def seed_and_first(
    keys: tl.tensor, steps: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of this row of a Rounding. `first` is its first element's index in the parameter."""
    own = keys + 3 * row
    step = tl.load(steps + tl.load(own)).to(tl.uint32)
    seed = _scramble(tl.load(own + 1).to(tl.uint32) + _scramble(step))
    return seed, tl.load(own + 2).to(tl.uint32)


@triton.jit
def noise_at(seed: tl.tensor, indices: tl.tensor, MOMENT: tl.constexpr) -> tl.tensor:
    a, b = _scramble(seed + 2 * MOMENT), _scramble(seed + 2 * MOMENT + 1)
    return (a * indices.to(tl.uint32) + b) >> 16


@triton.jit
def narrow_stochastically(value: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """`noise` has 16 bits."""
    bits = value.to(tl.uint32, bitcast=True)
    carried = tl.where(tl.abs(value) < _LARGEST, bits + noise, bits)
    return (carried >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
