"""What the C++ reducer asks of Python. The extension calls these methods by name."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from gradbuf import _devices

if TYPE_CHECKING:
    from gradbuf._comm.hook import HookedReduction
    from gradbuf._engine.engine import Engine


class ReducerCallbacks:
    """Any of them may run inside backward, on autograd's thread, under the sequencer's lock."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._inventory, self._comm = engine, engine.inventory, engine.comm

    def allocate(self, slots: Sequence[int]) -> None:
        self._engine.allocate(slots)

    def show_main_grad(self, slot: int, main_grad: torch.Tensor) -> None:
        self._engine.buffer.show_main_grad(slot, main_grad)

    def restore_memory(self) -> None:
        self._engine.buffer.restore_memory()

    def renew_sharded_grads(self, slots: Sequence[int]) -> None:
        self._engine.buffer.renew_sharded_grads(slots)

    def returned_dummy(self, slot: int) -> bool:
        attributes = vars(self._inventory.entries[slot].param)
        if not attributes.get("grad_added_to_main_grad", False):
            return False
        attributes["grad_added_to_main_grad"] = False
        # With zero_out_wgrad the dummy is zeros, to which a tied use has added a real gradient.
        return not attributes.get("zero_out_wgrad", False)

    def run_comm_hook(self, bucket: dist.GradBucket) -> HookedReduction:
        assert self._engine.comm_hook is not None
        return self._engine.comm_hook.run(bucket)

    def buffer_checksum(self) -> int:
        buffers = self._inventory.buffer_tensors().values()
        return zlib.crc32(repr([(tensor.dtype, tensor.shape) for tensor in buffers]).encode())

    def first_difference(self) -> str:
        inventory = self._inventory
        fingerprint = inventory.describe_buffers() if self._engine.reducer.has_buffers else []
        fingerprint += [f"'{e.name}' with strides {e.param.stride()}" for e in inventory.entries]
        return self._comm.meet("finish the sync").first_difference(fingerprint) or "unknown"

    def broadcast_buffers(self, root: int) -> None:
        if root != self._comm.rank:
            self._inventory.unshare_saved_buffers()
        self._comm.broadcast(list(self._inventory.buffer_tensors().values()), root)

    def refuse_capture(self) -> None:
        if _devices.is_capturing(self._inventory.device):
            raise RuntimeError(
                "gradbuf: a training step cannot be captured in a CUDA graph, since a replay would "
                "neither reduce nor step. Train without capture."
            )

    def notify_join(self) -> None:
        self._engine.on_sync()

    def step_aborted(self, ranks: Sequence[int]) -> None:
        if (group := self._engine.group).engines:
            group.note_abort(ranks)
