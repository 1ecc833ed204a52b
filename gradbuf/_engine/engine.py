"""Ties one module's parameters to a buffer, a reducer and its process group's sequencer."""

from __future__ import annotations

import os
import warnings
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from gradbuf import _C, _devices
from gradbuf._buffers.grads import GradBuffer
from gradbuf._buffers.inventory import (
    Entry,
    Inventory,
    check_gradient_comes_in_time,
    check_trainable,
)
from gradbuf._buffers.layout import Layout
from gradbuf._buffers.sharded_grad import ShardedGrad
from gradbuf._buffers.weights import WeightBuffer
from gradbuf._comm.context import CommContext, meet
from gradbuf._comm.hook import CommHook, HookedTransfer
from gradbuf._comm.parallel import ModelPosition
from gradbuf._comm.stall import name_ranks
from gradbuf._engine.history import StepHistory
from gradbuf.kernels import grad_kernel

# By the id of each parameter that has a main_grad.
owners: dict[int, Engine] = {}
_engines: list[Engine] = []
_changes = 0
# gradbuf's optimizers, in the order in which they were built.
all_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def changes() -> int:
    """Rises whenever owner_of() may have another answer, or a parameter gets a main_grad."""
    return _changes


def live() -> list[Engine]:
    return list(_engines)


def _note_change() -> None:
    global _changes
    _changes += 1


def owner_of(param: torch.Tensor) -> Engine | None:
    """For a parameter that has always been frozen, the newest wrapper that has it."""
    holders = (engine for engine in reversed(_engines) if id(param) in engine.slots)
    return owners.get(id(param)) or next(holders, None)


def finish(engines: Sequence[Engine]) -> bool:
    """Serves the other ranks' syncs and reduces what is left. Returns whether any rank joined."""
    for engine in engines:
        engine.comm.follow_timeout()
    dense = (engine for engine in engines if not engine.settings.experts)
    return _C.Sequencer.finish([(engine.comm.sequencer, engine.reducer) for engine in dense])


@dataclass
class LastAbort:
    count: int = 0
    passes: int | None = None
    """The reducer's count of passes then."""
    step_over: bool = True
    finish_owed: bool = False
    """Ranks cannot know whether the aborting one will call finish_grad_sync(), so all skip it."""


@dataclass(frozen=True)
class Settings:
    """What the ranks must have in common, apart from the model."""

    layout: Layout
    fp32_grads: bool
    init_sync: bool
    init_sync_buffers: bool
    sync_buffers: bool
    wire_dtype: torch.dtype
    position: ModelPosition
    has_experts: bool
    experts: bool = False
    """Whether these parameters are the experts, which a group within the data group reduces."""
    publishes_grad: bool = True
    """If not, `main_grad` is the only gradient, as in Megatron."""
    own_optimizers: bool = True
    """Whether gradbuf's optimizers may step it."""
    divisor: int | None = None
    """Of the sum over the ranks, if it is not the number of data-parallel ranks."""

    def describe(self) -> list[str]:
        return [
            self.layout.describe(),
            "a mean" if self.divisor is None else f"a sum divided by {self.divisor}",
            f"{'a' if self.publishes_grad else 'no'} .grad beside main_grad",
            f"fp32_grads={self.fp32_grads}",
            f"wire_dtype={self.wire_dtype}",
            f"{'some' if self.has_experts else 'no'} expert parameters",
            f"init_sync={self.init_sync}",
            f"broadcast_buffers={self.init_sync_buffers}",
            f"forward_sync_buffers={self.sync_buffers}",
        ]


def shared_error(entry: Entry) -> ValueError:
    return ValueError(
        f"gradbuf: '{entry.name}' already has a main_grad from another wrapper. Wrap the models "
        "that share it as one, or name it in ignored_params of all wrappers but one."
    )


def close_family(engine: Engine) -> None:
    for member in list(engine.family):
        member.close()


class Engine:
    def __init__(self, inventory: Inventory, settings: Settings, comm: CommContext) -> None:
        self.inventory = inventory
        self.settings = settings
        self.comm = comm
        self.grad_kernel = grad_kernel.select(inventory.device)
        self.comm_hook: CommHook | None = None
        self.on_round: Callable[[], None] = lambda: None
        self.abort = LastAbort()
        # This engine and, if its wrapper has experts, the wrapper's other one.
        self.family = [self]
        self.weights: WeightBuffer | None = None
        # By scaler; see optim/_scalings.py.
        self.scalings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._pid = os.getpid()

        entries = inventory.entries
        self.slots = {id(entry.param): slot for slot, entry in enumerate(entries)}
        # Experts see the tokens of all data-parallel ranks.
        self.data_size = comm.world * (settings.position.expert[1] if settings.experts else 1)
        self.reducer = _C.Reducer(
            [(entry.name, entry.param, entry.direct) for entry in entries],
            settings.publishes_grad,
            settings.divisor or self.data_size,
            settings.wire_dtype,
            inventory.device,
            self.grad_kernel.kernel,
            self,
        )
        self.steps = StepHistory(self.reducer, self.slots)
        self.buffer = GradBuffer(inventory, self.reducer, settings.layout, comm)
        self.sync_buffers(settings.sync_buffers)
        _engines.append(self)
        try:
            self.place([slot for slot, entry in enumerate(entries) if entry.param.requires_grad])
            comm.sequencer.add(self.reducer)
            comm.sequencer.rehearse(self.reducer)
            if settings.init_sync:
                self.broadcast_state(0, settings.init_sync_buffers)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Removes the hooks and frees the buffer. Not collective."""
        if os.getpid() != self._pid or self not in _engines:
            return
        _engines.remove(self)
        _note_change()
        self.comm.sequencer.retire(self.reducer)
        for entry in self.buffer.placed:
            owners.pop(id(entry.param), None)
        weights, self.weights, self.family = self.weights, None, []
        try:
            if weights is not None:
                weights.await_gathers()
        finally:
            self.buffer.release()

    def shard_gradients(self) -> None:
        """Collective. From now on buckets are reduce-scattered."""
        self.restore_memory()
        self.buffer.shard(sharded_grads=self.settings.publishes_grad)
        _note_change()
        self.comm.sequencer.rehearse(self.reducer)

    def shard(self) -> None:
        """Collective. Shards the gradients, and moves the weights into flat tensors."""
        if self.weights is None:
            self.shard_gradients()
            self.weights = WeightBuffer(self.inventory, self.buffer, self.comm)
            self.weights.adopt()

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.steps.note(optimizer)
        self.end_aborted_step()

    def first_unused_gradient(self) -> str | None:
        """The name of a parameter whose gradient no optimizer has stepped on."""
        stepped = self.steps.on_present_gradients()
        used = {id(param) for o in stepped for group in o.param_groups for param in group["params"]}
        for entry in self.inventory.entries:
            grad = None if id(entry.param) in used else entry.param.grad
            values = vars(entry.param)["main_grad"] if isinstance(grad, ShardedGrad) else grad
            if values is not None and values.to_dense().any():
                return entry.name
        return None

    def check_no_gradients_in_use(self) -> None:
        self.comm.sequencer.check_idle(self.reducer, "release_grad_buffer()")
        if name := self.first_unused_gradient():
            raise RuntimeError(
                f"gradbuf: release_grad_buffer() would lose the gradient of '{name}', which no "
                "optimizer has used. Step or zero the gradients first."
            )

    def drop_memory(self) -> None:
        self.comm.sequencer.drop_memory(self.reducer)
        self.buffer.drop_memory()

    def sync_buffers(self, enabled: bool) -> None:
        self.reducer.has_buffers = enabled and bool(self.inventory.buffers) and self.comm.world > 1

    def broadcast_state(self, root: int, with_buffers: bool) -> None:
        buffers = self.inventory.buffer_tensors().values() if with_buffers else ()
        self.comm.broadcast([*self.inventory.params.values(), *buffers], root)

    @property
    def joining(self) -> bool:
        return self.reducer.joining != _C.Joining.NO

    @property
    def aborted(self) -> bool:
        return not self.abort.step_over and self.abort.passes == self.reducer.passes

    def end_aborted_step(self) -> None:
        self.abort.step_over = True

    def forget_abort(self) -> None:
        """Call on all ranks at once. No later step or finish is then skipped for it."""
        self.abort = LastAbort(self.abort.count)

    # The rest is called by the reducer; csrc/host.h describes each.

    def place(self, slots: Sequence[int]) -> None:
        entries = [self.inventory.entries[slot] for slot in slots]
        for entry in entries:
            check_trainable(entry)
            if entry.direct and self.settings.publishes_grad:
                check_gradient_comes_in_time(entry.name, entry.param)
            if id(entry.param) in owners:
                raise shared_error(entry)
        self.buffer.place(slots)
        if self.settings.fp32_grads:
            self.buffer.use_fp32_grads(slots)
        owners.update((id(entry.param), self) for entry in entries)
        _note_change()

    def show_main_grad(self, slot: int, main_grad: torch.Tensor) -> None:
        self.buffer.show_main_grad(slot, main_grad)

    def restore_memory(self) -> None:
        self.buffer.restore_memory()

    def renew_stand_ins(self, slots: Sequence[int]) -> None:
        self.buffer.renew_stand_ins(slots)

    def returned_dummy(self, slot: int) -> bool:
        attributes = vars(self.inventory.entries[slot].param)
        if not attributes.get("grad_added_to_main_grad", False):
            return False
        attributes["grad_added_to_main_grad"] = False
        # With zero_out_wgrad the dummy is zeros, to which a tied use has added a real gradient.
        return not attributes.get("zero_out_wgrad", False)

    def run_comm_hook(self, bucket: dist.GradBucket) -> HookedTransfer:
        assert self.comm_hook is not None
        return self.comm_hook.run(bucket)

    def buffer_checksum(self) -> int:
        shapes = [
            (tensor.dtype, tensor.shape) for tensor in self.inventory.buffer_tensors().values()
        ]
        return zlib.crc32(repr(shapes).encode())

    def first_difference(self) -> str:
        group = self.comm.parent()
        assert group is not None
        fingerprint = self.inventory.describe_buffers() if self.reducer.has_buffers else []
        fingerprint += [
            f"'{e.name}' with strides {e.param.stride()}" for e in self.inventory.entries
        ]
        return meet(group, "finish the sync").first_difference(fingerprint) or "unknown"

    def broadcast_buffers(self, root: int) -> None:
        if root != self.comm.rank:
            self.inventory.unshare_saved_buffers()
        self.comm.broadcast(list(self.inventory.buffer_tensors().values()), root)

    def refuse_capture(self) -> None:
        if _devices.is_capturing(self.inventory.device):
            raise RuntimeError(
                "gradbuf: a training step cannot be captured in a CUDA graph, since a replay would "
                "neither reduce nor step. Train without capture."
            )

    def notify_join(self) -> None:
        self.on_round()

    def step_aborted(self, ranks: Sequence[int]) -> None:
        self.abort = LastAbort(self.abort.count + 1, self.reducer.passes, False, True)
        for member in self.family:
            member.reducer.sync_next_backward = False
        warnings.warn(
            f"gradbuf: {name_ranks(ranks)} of the group aborted this step: all gradients are gone.",
            RuntimeWarning,
            stacklevel=2,
        )
