"""Ties one module's parameters to a buffer, a reducer and its process group's sequencer."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from gradbuf import _C
from gradbuf._buffers import (
    BucketCaps,
    DefaultLayout,
    Entry,
    GradBuffer,
    Inventory,
    Layout,
    ShardedGrad,
    StagedBuffer,
    WeightBuffer,
)
from gradbuf._comm import CommContext, CommHook, ModelPosition
from gradbuf._engine import registry
from gradbuf._engine.callbacks import ReducerCallbacks
from gradbuf._engine.group import EngineGroup
from gradbuf._engine.history import StepHistory
from gradbuf._torch import dtensors
from gradbuf.kernels import grad_kernel
from gradbuf.kernels.grad_kernel import DTYPES


@dataclass(frozen=True)
class Settings:
    """What the ranks must have in common, apart from the model."""

    layout: Layout | None
    """None is the default, which depends on the back end."""
    fp32_grads: bool = False
    init_sync: bool = False
    init_sync_buffers: bool = False
    sync_buffers: bool = False
    wire_dtype: torch.dtype = torch.float32
    position: ModelPosition = ModelPosition()  # noqa: RUF009
    has_experts: bool = False
    experts: bool = False
    """Whether these parameters are the experts, which a group within the data group reduces."""
    publishes_grad: bool = True
    """If not, `main_grad` is the only gradient, as in Megatron."""
    own_optimizers: bool = True
    """Whether gradbuf's optimizers may step it."""
    divisor: int | None = None
    """Of the sum over the ranks, if it is not the number of data-parallel ranks."""
    wire_must_save: bool = False
    """Whether to send fp32 after all where `wire_dtype` would not send fewer bytes."""
    shard_grads: bool = False

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"position" if k == "place" else k: v for k, v in state.items()})

    def describe(self) -> list[str]:
        return [
            (self.layout or DefaultLayout()).describe(),
            "a mean" if self.divisor is None else f"a sum divided by {self.divisor}",
            f"{'a' if self.publishes_grad else 'no'} .grad beside main_grad",
            f"fp32_grads={self.fp32_grads}",
            f"shard_grads={self.shard_grads}",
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


def _connect_wire(settings: Settings, comm: CommContext) -> torch.dtype:
    """Collective. Returns the dtype in which the gradients travel."""
    if settings.wire_dtype == torch.float32 and not settings.shard_grads:
        return torch.float32
    if settings.wire_must_save and not comm.placement().narrow_wire_saves:
        return torch.float32
    comm.connect_nodes()
    return settings.wire_dtype


class Engine:
    def __init__(
        self, inventory: Inventory, settings: Settings, comm: CommContext, group: EngineGroup
    ) -> None:
        self.inventory = inventory
        self.settings = settings
        self.comm = comm
        self.grad_kernel = grad_kernel.select(inventory.device)
        self.comm_hook: CommHook | None = None
        self.group = group
        # Under torch's Join, called before each sync.
        self.on_sync: Callable[[], None] = lambda: None
        self.weights: WeightBuffer | None = None
        self._pid = os.getpid()

        entries = inventory.entries
        self.slots = {id(entry.outer): slot for slot, entry in enumerate(entries)}
        # Experts see the tokens of all data-parallel ranks.
        self.data_size = comm.world * (settings.position.expert[1] if settings.experts else 1)
        layout = settings.layout or DefaultLayout(
            comm.on_device, settings.wire_dtype != torch.float32, settings.shard_grads
        )
        round_numel = None
        if settings.shard_grads:
            assert isinstance(layout, (BucketCaps, DefaultLayout))
            round_numel = layout.cap(comm.world)
        self.reducer = _C.Reducer(
            [(entry.name, entry.param, entry.direct) for entry in entries],
            settings.publishes_grad,
            settings.divisor or self.data_size,
            _connect_wire(settings, comm),
            round_numel,
            inventory.device,
            self.grad_kernel.kernel,
            ReducerCallbacks(self),
        )
        self.steps = StepHistory(self.reducer)
        kind = StagedBuffer if settings.shard_grads else GradBuffer
        self.buffer = kind(inventory, self.reducer, layout, comm)
        self.sync_buffers(settings.sync_buffers)
        registry.add(self)
        try:
            inventory.stand_ins.attach_to(self.reducer)
            self.allocate([slot for slot, entry in enumerate(entries) if entry.param.requires_grad])
            comm.sequencer.add(self.reducer)
            comm.sequencer.rehearse(self.reducer)
            if settings.init_sync:
                self.broadcast_state(0, settings.init_sync_buffers)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Removes the hooks and frees the buffer. Not collective."""
        if os.getpid() != self._pid or self not in registry.live():
            return
        registry.remove(self)
        self.comm.sequencer.retire(self.reducer)
        # Leaving the group breaks a cycle that would keep the parameters until the next collection.
        weights, self.weights, self.group = self.weights, None, EngineGroup()
        try:
            if weights is not None:
                weights.await_gathers()
        finally:
            with self.inventory.stand_ins.releasing():
                self.buffer.release()

    def shard_gradients(self) -> None:
        """Collective. From now on buckets are reduce-scattered."""
        self.buffer.restore_memory()
        self.buffer.shard(sharded_grads=self.settings.publishes_grad)
        registry.note_change()
        self.comm.sequencer.rehearse(self.reducer)

    def shard(self, whole: frozenset[int]) -> None:
        """Collective. Shards the gradients, and moves the weights into flat tensors.

        Each slot of `whole` goes to a single rank, which may move the shards of all others.
        """
        if self.weights is None or not whole <= self.buffer.kept_whole:
            self.inventory.restrict("a model with a sharded optimizer", self.buffer.allocated)
            if self.weights is not None:
                self.weights.await_gathers()
            self.buffer.restore_memory()
            self.buffer.keep_whole(whole)
            self.shard_gradients()
            self.weights = self.weights or WeightBuffer(self.inventory, self.buffer, self.comm)
            self.weights.adopt()

    def slots_of(self, params: Iterable[torch.Tensor]) -> list[int]:
        """Leaves out the parameters that it does not have."""
        return [self.slots[key] for key in map(id, params) if key in self.slots]

    def first_unused_gradient(self) -> str | None:
        """The name of a parameter whose gradient no optimizer has stepped on."""
        stepped = self.steps.on_present_gradients()
        used = {id(param) for o in stepped for param in registry.params_of(o)}
        for slot, entry in enumerate(self.inventory.entries):
            if id(entry.outer) in used or entry.outer.grad is None:
                continue
            grad = dtensors.local_of(entry.outer.grad)
            if (
                self.buffer.is_nonzero(slot)
                if isinstance(grad, ShardedGrad)
                else grad.to_dense().any()
            ):
                return entry.name
        return None

    def sync_buffers(self, enabled: bool) -> None:
        self.reducer.has_buffers = enabled and bool(self.inventory.buffers) and self.comm.world > 1

    def broadcast_state(self, root: int, with_buffers: bool) -> None:
        buffers = self.inventory.buffer_tensors().values() if with_buffers else ()
        self.comm.broadcast([*self.inventory.plain_params().values(), *buffers], root)

    @property
    def joining(self) -> bool:
        return self.reducer.joining != _C.Joining.NO

    def set_joining(self, joining: _C.Joining, on_sync: Callable[[], None]) -> None:
        self.on_sync, self.reducer.joining = on_sync, joining

    def set_comm_hook(self, hook: CommHook) -> None:
        self.comm_hook, self.reducer.has_comm_hook = hook, True

    def allocate(self, slots: Sequence[int]) -> None:
        """Gives trainable parameters their memory in the buffer, and their `main_grad`."""
        entries = [self.inventory.entries[slot] for slot in slots]
        for entry in entries:
            entry.check_trainable(self.inventory.fp32_only)
            if entry.direct and self.settings.publishes_grad:
                entry.check_gradient_comes_in_time()
            if registry.main_grad_owner(entry.outer):
                raise shared_error(entry)
        self.buffer.allocate(slots)
        if self.settings.fp32_grads:
            pairs = zip(slots, entries, strict=True)
            self.buffer.use_fp32_grads(slot for slot, e in pairs if e.param.dtype in DTYPES)
        registry.claim(self, (entry.outer for entry in entries))
