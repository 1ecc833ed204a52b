"""Stochastic rounding to bf16 for the Triton kernels. rounding_reference.py defines it."""

import triton
import triton.language as tl

from gradbuf.kernels import rounding_reference

_STRIDE = tl.constexpr(rounding_reference.STRIDE)
_FACTOR = tl.constexpr(rounding_reference.FACTOR)
_LARGEST = tl.constexpr(rounding_reference.LARGEST)


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    mixed = (bits ^ (bits >> 16)) * _FACTOR
    return (mixed ^ (mixed >> 15)) * _FACTOR


@triton.jit
def origin_of(keys: tl.tensor, steps: tl.tensor, row: tl.tensor) -> tl.tensor:
    """What noise_at() needs for this row of a Rounding."""
    own = keys + 3 * row
    step = tl.load(steps + tl.load(own)).to(tl.uint32)
    seed = _scramble(_scramble(tl.load(own + 1).to(tl.uint32) + step * _STRIDE))
    return seed + tl.load(own + 2).to(tl.uint32) * _STRIDE


@triton.jit
def noise_at(origin: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return _scramble(origin + indices.to(tl.uint32) * _STRIDE)


@triton.jit
def narrow_stochastically(value: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """`noise` has 16 bits."""
    bits = value.to(tl.uint32, bitcast=True)
    carried = tl.where(tl.abs(value) < _LARGEST, bits + noise, bits)
    return (carried >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
