"""Gathers the weights of which Megatron Core's DistributedOptimizer has updated a shard.

With overlap_param_gather that optimizer says nothing when it has stepped, so the wrapper must tell
from the calls around the step.
"""

from __future__ import annotations

import enum
import itertools
import weakref
from collections.abc import Sequence

from torch import nn
from torch.utils.hooks import RemovableHandle

from gradbuf import _torch
from gradbuf._comm import Gather, PendingGathers, await_weights
from gradbuf._engine import Engine, EngineGroup
from gradbuf.integrations._megatron.buffers import Bucket

_Buckets = Sequence[tuple[Engine, Bucket]]

_numbers = itertools.count()
# In the order in which they were made, which all ranks share.
_all: weakref.WeakValueDictionary[int, Gathers] = weakref.WeakValueDictionary()


class _Weights(enum.Enum):
    CURRENT = enum.auto()
    IN_DOUBT = enum.auto()  # the gradients are reduced, and the step may have been made
    GUESSED = enum.auto()  # they were gathered in that state
    STALE = enum.auto()  # the next step has begun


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
        self._buckets = sorted(buckets, key=lambda pair: order[id(pair[1].params_list[-1])])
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

    def start(self) -> None:
        """Collective. Whatever reads a weight next waits for its bucket."""
        self.wait()
        self._weights = _Weights.CURRENT
        started: dict[Engine, list[Gather]] = {engine: [] for engine in self._gathers}
        for engine, bucket in self._buckets:
            assert bucket.param_data is not None
            if not self._group.closed and engine.comm.world > 1:
                handle = engine.comm.sequencer.gather_shards(bucket.param_data)
                started[engine].append(Gather(bucket.params_list, handle))
        for engine, gathers in started.items():
            self._gathers[engine].expect(gathers, (), self._module())

    def wait(self) -> None:
        # Last first, since their guards may lie on one module.
        for pending in reversed(self._gathers.values()):
            pending.await_all()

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
        for gathers in list(_all.values()) if self._weights is _Weights.STALE else ():
            gathers.start_if_due(asked=gathers is self)

    def start_if_due(self, asked: bool) -> None:
        if (asked or not self._aligned) and self._hooks and self._weights is _Weights.STALE:
            self.start()

    def hook_forward(self) -> None:
        module = self._module()
        if module is None or self._hooks:
            return

        @_torch.disable_dynamo
        def before_call(called: nn.Module, _: object) -> None:
            if self._weights is _Weights.STALE:
                self.start_if_stale()
                # This call is already past its guard.
                await_weights(called.parameters(recurse=False))
            elif self._weights is _Weights.IN_DOUBT:
                self.gather_now()

        callable_parts = (m for m in module.modules() if m is module or m._parameters)
        self._hooks = [part.register_forward_pre_hook(before_call) for part in callable_parts]

    def unhook_forward(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
