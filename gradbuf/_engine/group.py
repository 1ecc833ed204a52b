"""What a wrapper talks to: its engines as one, and the state of its last aborted step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from gradbuf import _C
from gradbuf._comm import stall
from gradbuf._engine.outputs import entry_points
from gradbuf._errors import name_ranks, warn

if TYPE_CHECKING:
    from gradbuf._engine.engine import Engine


def finish(
    engines: Sequence[Engine], call: str, trusts_seal: bool = False, seals: bool = False
) -> bool:
    """Serves the other ranks' syncs and reduces what is left. Returns whether any rank joined.

    The flags are those of Note [Going ahead] in csrc/sync/sync.h.
    """
    for engine in engines:
        engine.comm.follow_timeout()
    dense = (engine for engine in engines if not engine.settings.experts)
    with stall.during(call):
        return _C.Sequencer.finish(
            [(engine.comm.sequencer, engine.reducer) for engine in dense], trusts_seal, seals
        )


@dataclass
class _Abort:
    passes: int | None = None
    """The dense reducer's count of passes when the abort came."""
    step_over: bool = True
    skip_finish: bool = False
    """Ranks cannot know whether the aborting one will call finish_grad_sync(), so all skip it."""


class EngineGroup:
    """A wrapper's dense engine and then, if it has experts on other ranks, theirs.

    It is empty for a wrapper that has not started or has no parameters, and then does nothing.
    """

    def __init__(self) -> None:
        self.engines: list[Engine] = []
        self.closed = False
        self.aborts = 0
        self.before_close: Callable[[], None] = lambda: None
        self._abort = _Abort()

    @property
    def dense(self) -> Engine:
        return self.engines[0]

    def close(self) -> None:
        """Not collective. The dense engine stays, so that using it raises its sequencer's error."""
        try:
            self.before_close()
        finally:
            engines, self.engines = self.engines, self.engines[:1]
            self.closed = bool(engines)
            for engine in engines:
                engine.close()

    def before_forward(self, module: nn.Module) -> bool:
        """Returns whether there is anything to train."""
        if not self.engines:
            return False
        self.end_aborted_step()
        self.dense.inventory.check_no_new_parameters(module)
        for engine in self.engines:
            engine.comm.follow_timeout()
        return self.prepare_reducers()

    def prepare_reducers(self) -> bool:
        return any([e.comm.sequencer.prepare_forward(e.reducer) for e in self.engines])

    def after_forward(self, output: Any, training: bool) -> Any:
        output, tensors = entry_points(output, training)
        for engine in self.engines:
            engine.comm.sequencer.mark_outputs(engine.reducer, tensors)
        return output

    def require_sync(self, required: bool) -> None:
        for engine in self.engines:
            engine.reducer.require_sync = required

    def force_sync(self, forced: bool = True) -> None:
        """The next backward or finish syncs, even if the forward ran under no_sync()."""
        for engine in self.engines:
            engine.reducer.sync_next_backward = forced

    def finish_sync(self) -> None:
        skip, self._abort.skip_finish = self.aborted and self._abort.skip_finish, False
        if self.engines and not skip:
            finish(self.engines, "finish_grad_sync()")
            self._abort.skip_finish = False

    def zero(self) -> None:
        self.end_aborted_step()
        for engine in self.engines:
            engine.comm.sequencer.zero(engine.reducer)

    def drop_memory(self) -> None:
        for engine in self.engines:
            engine.comm.sequencer.drop_memory(engine.reducer)
            engine.buffer.drop_memory()

    def restore_memory(self) -> None:
        for engine in self.engines:
            engine.buffer.restore_memory()

    def abort_step(self) -> None:
        if self.engines:
            with stall.during("backward(), finish_grad_sync() or abort_step()"):
                self.dense.comm.sequencer.abort(self.dense.reducer)

    def note_abort(self, ranks: Sequence[int]) -> None:
        """A sync has found that these ranks, perhaps this one, aborted the step."""
        self.aborts += 1
        self._abort = _Abort(self.dense.reducer.passes, step_over=False, skip_finish=True)
        self.force_sync(False)
        rest = (
            " The rest of the split model learns of it only in the step() of one of gradbuf's "
            "optimizers. With any other, call abort_step() there too."
        )
        warn(
            f"{name_ranks(ranks)} of the group aborted this step: all gradients are gone."
            f"{rest if self.dense.settings.position.splits_model else ''}"
        )

    @property
    def idle_since_abort(self) -> bool:
        """Whether no backward or sync has come since the last abort."""
        return bool(self.engines) and self._abort.passes == self.dense.reducer.passes

    @property
    def aborted(self) -> bool:
        return not self._abort.step_over and self.idle_since_abort

    def end_aborted_step(self) -> None:
        self._abort.step_over = True

    def forget_abort(self) -> None:
        """Call on all ranks at once. No later step or finish is then skipped for it."""
        self._abort = _Abort()
