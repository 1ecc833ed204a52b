"""The fp32 buffer, and the attributes that it puts on parameters."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gradbuf import _C, _layout
from gradbuf._inventory import Entry

_ATTRIBUTES = ("main_grad", "__getstate__")


def _state_without_buffer(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if key not in _ATTRIBUTES}


class GradBuffer:
    """One contiguous segment, and a further one whenever frozen parameters become trainable."""

    def __init__(
        self,
        entries: Sequence[Entry],
        device: torch.device,
        caps: _layout.BucketCaps,
        world: int,
        fp32_grads: bool,
    ) -> None:
        self._entries = entries
        self._device = device
        self._caps = caps
        self._world = world
        self._fp32_grads = fp32_grads
        self.segments: list[torch.Tensor] = []
        self.buckets: list[_layout.BucketLayout] = []
        self._grad_dtypes: dict[int, torch.dtype | None] = {}

    @property
    def placed(self) -> list[Entry]:
        return [self._entries[slot] for bucket in self.buckets for slot in bucket.slots]

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and any(
            0 <= tensor.data_ptr() - segment.data_ptr() < segment.nbytes
            for segment in self.segments
        )

    def place(self, slots: Sequence[int], reducer: _C.Reducer) -> None:
        numels = {slot: self._entries[slot].param.numel() for slot in slots}
        buckets = _layout.plan(numels, self._caps, self._world)
        total = sum(bucket.numel for bucket in buckets)
        segment = torch.zeros(total, dtype=torch.float32, device=self._device)
        self.segments.append(segment)
        for bucket in buckets:
            flat = segment.narrow(0, bucket.start, bucket.numel)
            main_grads = reducer.add_bucket(flat, bucket.slots, bucket.offsets)
            self.buckets.append(bucket)
            for slot, main_grad in zip(bucket.slots, main_grads, strict=True):
                self._equip(slot, main_grad)

    def _equip(self, slot: int, main_grad: torch.Tensor) -> None:
        param = self._entries[slot].param
        attributes = vars(param)
        attributes["main_grad"] = main_grad
        # Pickling a parameter stores its attributes, and with main_grad the whole buffer.
        attributes["__getstate__"] = functools.partial(_state_without_buffer, attributes)
        if self._fp32_grads and param.grad_dtype != torch.float32:
            # None admits an fp32 `.grad`. float32 would too, but would make autograd cast.
            self._grad_dtypes[slot] = param.grad_dtype
            param.grad_dtype = None

    def release(self) -> None:
        """Leaves the parameters as plain autograd expects them, with their gradients."""
        for slot in (slot for bucket in self.buckets for slot in bucket.slots):
            param = self._entries[slot].param
            for attribute in _ATTRIBUTES:
                vars(param).pop(attribute, None)
            grad, param.grad = param.grad, None
            if slot in self._grad_dtypes:
                param.grad_dtype = self._grad_dtypes[slot]
            if grad is not None and grad.shape == param.shape:
                param.grad = grad.to(param.grad_dtype or grad.dtype, copy=self.holds(grad))
        self.segments = []
        self.buckets = []
