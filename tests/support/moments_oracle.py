"""Rounds the moments of torch's AdamW as gradbuf's must with moments_dtype=torch.bfloat16.

Their fp32 arithmetic differs in the last bits, which now and then decides a rounding. So each
element has bounds on how far gradbuf's may be off. For most elements they stay zero.
"""

import collections
import zlib

import numpy as np
import torch

# How far the two may be apart in fp32, as a share of the moment's largest value so far. The norm
# that clips a gradient may be off by 1e-5, and the second moment has its square.
_FP32_ERROR = 2e-5


def _scrambled(bits):
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x7FEB352D)
    return bits ^ (bits >> 16)


def random_bits(name, step, like):
    """For each moment of a whole, row-major parameter."""
    seed = _scrambled(_scrambled(np.array([step], "u4")) + np.uint32(zlib.crc32(name.encode())))
    a, b, c, d = _scrambled(seed + np.arange(4, dtype="u4"))
    indices = np.arange(like.numel(), dtype="u4")
    bits = {"exp_avg": (a * indices + b) >> 16, "exp_avg_sq": (c * indices + d) >> 16}
    return {k: like.new_tensor(v.astype("f4")).int().view(like.shape) for k, v in bits.items()}


def _rounded(value, bits):
    if bits is None:
        return value.bfloat16().float()
    return ((value.view(torch.int32) + bits) >> 16 << 16).view(torch.float32)


class NarrowMoments:
    def __init__(self, optimizer, names):
        self._optimizer, self._names = optimizer, names
        self._narrow = False
        # Both by the weight and the moment's name.
        self._errors = collections.defaultdict(float)
        self._peaks = {}
        self.slack = collections.defaultdict(float)
        """By weight: how far the roundings that are in doubt may have moved it."""

    def load_as(self, dtype):
        self._narrow = dtype == torch.bfloat16
        for weight, key in self._peaks if self._narrow else ():
            self._round(weight, key, None)

    def after_step(self):
        for group in self._optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and "exp_avg" in self._optimizer.state[weight]:
                    self._follow(weight, group)

    def _follow(self, weight, group):
        state = self._optimizer.state[weight]
        step = int(state["step"])
        bits = random_bits(self._names[weight], step, weight.detach())
        for key, beta in zip(bits, group["betas"], strict=True):
            self._errors[weight, key] *= beta
            size = state[key].abs()
            self._peaks[weight, key] = self._peaks.get((weight, key), size).maximum(size)
        average, square = (state[key] for key in bits)
        of_average, of_square = (self._errors[weight, key] for key in bits)
        first, second = (1 - beta**step for beta in group["betas"])
        roots = [((square + by).clamp(min=0) / second).sqrt() for by in (of_square, -of_square)]
        moved = of_average + average.abs() * (roots[0] - roots[1]) / group["eps"]
        self.slack[weight] += group["lr"] / first / group["eps"] * moved
        for key in bits if self._narrow else ():
            self._round(weight, key, bits[key])

    def _round(self, weight, key, bits):
        moment = self._optimizer.state[weight][key]
        error = self._errors[weight, key] + _FP32_ERROR * self._peaks[weight, key]
        low, high = _rounded(moment - error, bits), _rounded(moment + error, bits)
        moment.copy_(_rounded(moment, bits))
        self._errors[weight, key] = (high - moment).maximum(moment - low)
