"""Gathers the weights of which Megatron Core's DistributedOptimizer has updated a shard.

With overlap_param_gather that optimizer says nothing when it has stepped, so the wrapper must tell
from the calls around the step.
"""

from __future__ import annotations

import enum
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence

from torch import nn
from torch.utils.hooks import RemovableHandle

from gradbuf import _devices, _torch
from gradbuf._comm import CallGuards, PendingGathers, await_weights
from gradbuf._engine import Engine, EngineGroup
from gradbuf._torch import patches
from gradbuf.integrations._megatron.buffers import Bucket
from gradbuf.integrations._megatron.stages import Launches, Stages

_Buckets = Sequence[tuple[Engine, Bucket]]

_numbers = itertools.count()
# In the order in which they were made, which all ranks share.
_all: weakref.WeakValueDictionary[int, Gathers] = weakref.WeakValueDictionary()


class _Weights(enum.Enum):
    CURRENT = enum.auto()
    IN_DOUBT = enum.auto()  # the gradients are reduced, and the step may have been made
    GUESSED = enum.auto()  # they were gathered in that state
    STALE = enum.auto()  # the next step has begun


@_torch.hidden_from_dynamo
def _launch_all_started() -> None:
    """Gradients share the gathers' communicator, and a rank without a forward has launched all."""
    for gathers in list(_all.values()):
        gathers.launches.launch_all()


class Gathers:
    def __init__(
        self, module: nn.Module, group: EngineGroup, buckets: _Buckets, aligned: bool
    ) -> None:
        """`aligned`: the pipeline schedule says when to start."""
        self._module = weakref.ref(module)
        self._group = group
        self._aligned = aligned
        engines = dict.fromkeys(engine for engine, _ in buckets)
        # Forward tends to need them in the order of registration.
        order = {id(param): index for index, param in enumerate(module.parameters())}
        shared = (pair for pair in buckets if pair[0].comm.world > 1)
        self._buckets = sorted(shared, key=lambda pair: order[id(pair[1].params_list[-1])])
        self._stages: Stages | None = None
        if any(engine.comm.one_queue for engine, _ in self._buckets):
            self._stages = Stages(module, [bucket.params_list for _, bucket in self._buckets])
            self._buckets = [self._buckets[index] for index in self._stages.order]
            patches.before_backwards(_launch_all_started)
        self.launches = Launches((), None)
        self._in_forward = False
        self._calls = CallGuards()
        for place, count in self._stages.due_at.items() if self._stages else ():
            self._calls.before_waiting[place] = self._launcher(count)
        self._gathers = {e: PendingGathers(e.comm.sequencer, e.inventory.device) for e in engines}
        self._weights = _Weights.CURRENT
        self._hooks: list[RemovableHandle] = []
        _all[next(_numbers)] = self

    def _aborts(self) -> int:
        return sum(self._group.aborts for engine in self._gathers if not engine.settings.experts)

    @property
    def _weights(self) -> _Weights:
        """After an abort, some ranks call finish_grad_sync() and others do not."""
        state, aborts = self._noted
        return state if aborts == self._aborts() else _Weights.IN_DOUBT

    @_weights.setter
    def _weights(self, state: _Weights) -> None:
        self._noted = state, self._aborts()

    def start(self, stages: Stages | None = None) -> None:
        """Collective. Whatever reads a weight next waits for its bucket."""
        _launch_all_started()
        self.wait()
        self._weights = _Weights.CURRENT
        if self._group.closed or not self._buckets:
            return
        jobs = []
        for engine, bucket in self._buckets:
            assert bucket.param_data is not None
            jobs.append((engine.comm.sequencer, bucket.param_data))
        stream = _devices.current_stream(self._group.dense.inventory.device)
        self.launches = Launches(jobs, stream)
        self.launches.launch_first(len(jobs) if stages is None else stages.due_at_start)
        self._calls.follow(self._module())
        for number, (engine, bucket) in enumerate(self._buckets):
            transfer, params = functools.partial(self.launches.transfer, number), bucket.params_list
            self._gathers[engine].expect(transfer, params, self._calls.of(params))

    def wait(self) -> None:
        self.launches.launch_all()
        for pending in self._gathers.values():
            pending.await_all()

    @_torch.hidden_from_dynamo
    def forward_begins(self) -> None:
        self._in_forward = True

    @_torch.hidden_from_dynamo
    def forward_ends(self) -> None:
        self._in_forward = False
        self.launches.launch_all()

    def gather_now(self) -> None:
        """Collective. A step that is still to come does not write into a gather in flight."""
        in_doubt = self._weights in (_Weights.IN_DOUBT, _Weights.GUESSED)
        self.start()
        self.wait()
        if in_doubt:
            self._weights = _Weights.GUESSED

    def gradients_reduced(self) -> None:
        self._weights = _Weights.IN_DOUBT

    def gradients_zeroed(self) -> None:
        if self._weights is _Weights.GUESSED and self._hooks:
            # The forward may be over, and a gather must not start in the middle of its backward.
            self.start()
            self.wait()
        elif self._weights is not _Weights.CURRENT:
            self._weights = _Weights.STALE

    def before_abort(self) -> None:
        """Takes part in the gather that the other ranks' forward is waiting for."""
        if self._hooks and self._weights in (_Weights.IN_DOUBT, _Weights.GUESSED):
            raise RuntimeError(
                "gradbuf: under overlap_param_gather, abort_step() cannot tell which gathers the "
                "other ranks will start. Begin each step with zero_grad_buffer(), on all ranks."
            )
        self.start_if_stale()

    def start_if_stale(self) -> None:
        """For all wrappers at once, so that the ranks may run their models in different orders."""
        _launch_all_started()
        others = list(_all.values()) if self._weights is _Weights.STALE else []
        due = [gathers for gathers in others if gathers.is_due(asked=gathers is self)]
        # A rank that ran another model first would have launched all of this one's.
        staged = self._in_forward and due == [self]
        for gathers in due:
            gathers.start(self._stages if staged else None)

    def is_due(self, asked: bool) -> bool:
        stale = self._weights is _Weights.STALE
        return stale and bool(self._hooks) and (asked or not self._aligned)

    def hook_forward(self) -> None:
        module = self._module()
        if module is None or self._hooks:
            return

        @_torch.hidden_from_dynamo
        def before_call(called: nn.Module, _: object) -> None:
            weights = self._weights
            if weights is _Weights.STALE:
                self.start_if_stale()
                # This call is already past its guard.
                await_weights(called.parameters(recurse=False))
            elif weights is _Weights.IN_DOUBT:
                self.gather_now()

        callable_parts = (m for m in module.modules() if m is module or m._parameters)
        self._hooks = [part.register_forward_pre_hook(before_call) for part in callable_parts]
        if self._stages is not None and (block := self._stages.block()) is not None:
            for place, count in self._stages.due_at.items():
                hook = place.register_forward_pre_hook(self._launcher(count), prepend=True)
                self._hooks.append(hook)
            rest = self._launcher(len(self._buckets))
            self._hooks.append(block.register_forward_hook(rest, prepend=True))

    def _launcher(self, count: int) -> Callable[..., None]:
        @_torch.hidden_from_dynamo
        def launch(*_: object) -> None:
            self.launches.launch_first(count)

        return launch

    def unhook_forward(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
