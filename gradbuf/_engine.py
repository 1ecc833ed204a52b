"""Ties one module's parameters to a buffer, a reducer and its process group's sequencer."""

from __future__ import annotations

import functools
import gc
import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradbuf import _C, _backends, _build, _channel, _comm_hook
from gradbuf._buffer import GradBuffer
from gradbuf._inventory import Entry, Inventory, check_trainable
from gradbuf._layout import BucketCaps
from gradbuf._stall import name_ranks

# By the id of each parameter that has a main_grad.
_owners: dict[int, Engine] = {}


@dataclass(frozen=True)
class Settings:
    """What the ranks must have in common, apart from the model."""

    caps: BucketCaps
    fp32_grads: bool
    init_sync: bool
    init_sync_buffers: bool
    sync_buffers: bool

    def describe(self) -> list[str]:
        caps = ", ".join(f"{numel * 4 / 2**20:.9g}" for numel in self.caps.sizes)
        return [
            f"bucket_cap_mb={caps}" if self.caps.taper else f"bucket_cap_mb_list=[{caps}]",
            f"fp32_grads={self.fp32_grads}",
            f"init_sync={self.init_sync}",
            f"broadcast_buffers={self.init_sync_buffers}",
            f"forward_sync_buffers={self.sync_buffers}",
        ]


@functools.cache
def _watch_optimizers() -> None:
    @torch._disable_dynamo
    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        params = (param for group in optimizer.param_groups for param in group["params"])
        for engine in filter(None, set(map(_owners.get, map(id, params)))):
            engine.reducer.count_update()
            engine.end_aborted_step()

    register_optimizer_step_pre_hook(before_step)


def _superseded_by(inventory: Inventory) -> set[Engine]:
    """Returns the engines whose whole model is being wrapped again."""

    def earlier() -> dict[Engine, bool]:
        owners = {_owners.get(id(entry.param)) for entry in inventory.entries}
        return {engine: inventory.covers(engine.inventory) for engine in owners if engine}

    if not all(earlier().values()):
        gc.collect()
    covered = {engine for engine, whole in earlier().items() if whole}
    for entry in inventory.entries:
        if entry.param.requires_grad and _owners.get(id(entry.param)) not in (None, *covered):
            raise _shared_error(entry)
    return covered


def _shared_error(entry: Entry) -> ValueError:
    return ValueError(
        f"gradbuf: '{entry.name}' already has a main_grad from another wrapper. Wrap the models "
        "that share it as one, or name it in ignored_params of all wrappers but one."
    )


def create(
    prepare: Callable[[], tuple[Inventory, Settings]], group: dist.ProcessGroup | None
) -> Engine:
    """Collective. If `prepare` raises on any rank, or the ranks differ, all of them raise."""
    meeting = None
    if group is not None:
        _channel.Channel.abort_failed_rounds(group)
        meeting = _channel.meet(group)
    try:
        inventory, settings = prepare()
        if settings.init_sync_buffers:
            inventory.check_buffers()
        if group is not None:
            _channel.check_group(group, inventory.device)
        superseded = _superseded_by(inventory)
        _build.load()
    except Exception as error:
        if meeting is not None:
            meeting.first_problem(f"rank {dist.get_rank()} cannot wrap its model: {error}")
        raise
    if meeting is not None:
        if problem := meeting.first_problem(None):
            raise RuntimeError(f"gradbuf: {problem}")
        facts = [f"a model on {inventory.device.type}", *settings.describe()]
        facts += inventory.describe_params()
        facts += inventory.describe_buffers() if settings.init_sync_buffers else []
        if difference := meeting.first_difference(facts):
            raise RuntimeError(f"gradbuf: the ranks wrap different models: {difference}.")
    channel = _channel.Channel.of(group, inventory.device)
    for engine in superseded:
        engine.close()
    return Engine(inventory, settings, channel)


class Engine:
    def __init__(self, inventory: Inventory, settings: Settings, channel: _channel.Channel) -> None:
        self.inventory = inventory
        self.settings = settings
        self.channel = channel
        self.backend = _backends.select(inventory.device)
        self.comm_hook: _comm_hook.CommHook | None = None
        self.on_round: Callable[[], None] = lambda: None
        self._pid = os.getpid()
        # The reducer's count of passes at an abort, until the step is seen to be over.
        self._aborted_at: int | None = None
        self._skip_finish = False
        _watch_optimizers()

        entries = inventory.entries
        self.buffer = GradBuffer(
            entries, inventory.device, settings.caps, channel.world, settings.fp32_grads
        )
        self.reducer = _C.Reducer(
            [(entry.name, entry.param, entry.direct) for entry in entries],
            settings.fp32_grads,
            inventory.device,
            self.backend.kernel,
            self,
        )
        self.sync_buffers(settings.sync_buffers)
        try:
            self.place([slot for slot, entry in enumerate(entries) if entry.param.requires_grad])
            channel.sequencer.add(self.reducer)
            channel.warm_up(self.buffer.segments[0], [b.numel for b in self.buffer.buckets])
            if settings.init_sync:
                self.broadcast_state(0, settings.init_sync_buffers)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Removes the hooks and frees the buffer. Not collective."""
        if os.getpid() != self._pid:
            return
        self.channel.sequencer.retire(self.reducer)
        for entry in self.buffer.placed:
            _owners.pop(id(entry.param), None)
        self.buffer.release()

    def sync_buffers(self, enabled: bool) -> None:
        self.reducer.has_buffers = (
            enabled and bool(self.inventory.buffers) and self.channel.world > 1
        )

    def broadcast_state(self, root: int, with_buffers: bool) -> None:
        buffers = self.inventory.buffer_tensors().values() if with_buffers else ()
        self.channel.broadcast([*self.inventory.params.values(), *buffers], root)

    @property
    def aborted(self) -> bool:
        return self._aborted_at == self.reducer.passes

    def finish(self) -> None:
        # After an abort, ranks cannot know whether the aborting one will come to this call too.
        if not (self.aborted and self._skip_finish):
            self.channel.sequencer.finish(self.reducer)
        self._skip_finish = False

    def end_aborted_step(self) -> None:
        self._aborted_at = None

    # The rest is called by the reducer; csrc/host.h describes each.

    def place(self, slots: Sequence[int]) -> None:
        entries = [self.inventory.entries[slot] for slot in slots]
        for entry in entries:
            check_trainable(entry)
            if id(entry.param) in _owners:
                raise _shared_error(entry)
        self.buffer.place(slots, self.reducer)
        _owners.update((id(entry.param), self) for entry in entries)

    def returned_dummy(self, slot: int) -> bool:
        attributes = vars(self.inventory.entries[slot].param)
        if not attributes.get("grad_added_to_main_grad", False):
            return False
        attributes["grad_added_to_main_grad"] = False
        # With zero_out_wgrad the dummy is zeros, to which a tied use has added a real gradient.
        return not attributes.get("zero_out_wgrad", False)

    def run_comm_hook(self, bucket: dist.GradBucket) -> _comm_hook.HookedTransfer:
        assert self.comm_hook is not None
        return self.comm_hook.run(bucket)

    def buffer_checksum(self) -> int:
        shapes = [
            (tensor.dtype, tensor.shape) for tensor in self.inventory.buffer_tensors().values()
        ]
        return zlib.crc32(repr(shapes).encode())

    def broadcast_buffers(self, root: int) -> None:
        if root != self.channel.rank:
            self.inventory.unshare_saved_buffers()
        self.channel.broadcast(list(self.inventory.buffer_tensors().values()), root)

    def notify_join(self) -> None:
        self.on_round()

    def step_aborted(self, ranks: Sequence[int]) -> None:
        self._aborted_at = self.reducer.passes
        self._skip_finish = True
        warnings.warn(
            f"gradbuf: {name_ranks(ranks)} of the group aborted this step: all gradients are gone.",
            RuntimeWarning,
            stacklevel=2,
        )
