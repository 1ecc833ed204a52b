"""What every wrapper does with its engines: the dense one, and then its experts' if it has any."""

from __future__ import annotations

from typing import Any

from torch import nn

from gradbuf._comm import stall
from gradbuf._engine.engine import Engine, finish
from gradbuf._engine.outputs import entry_points


def members(dense: Engine) -> list[Engine]:
    # A closed engine has no family, and its sequencer explains what happened.
    return dense.family or [dense]


def before_forward(dense: Engine, module: nn.Module) -> bool:
    """Returns whether there is anything to train."""
    dense.end_aborted_step()
    dense.inventory.check_no_new_parameters(module)
    for engine in members(dense):
        engine.comm.follow_timeout()
    return any([e.comm.sequencer.prepare_forward(e.reducer) for e in members(dense)])


def after_forward(dense: Engine, output: Any, training: bool) -> Any:
    output, tensors = entry_points(output, training)
    for engine in members(dense):
        engine.comm.sequencer.mark_outputs(engine.reducer, tensors)
    return output


def zero(dense: Engine) -> None:
    for engine in members(dense):
        engine.end_aborted_step()
        engine.comm.sequencer.zero(engine.reducer)


def abort(dense: Engine) -> None:
    with stall.during("backward(), finish_grad_sync() or abort_step()"):
        dense.comm.sequencer.abort(dense.reducer)


def finish_sync(dense: Engine) -> None:
    skip, dense.abort.finish_owed = dense.aborted and dense.abort.finish_owed, False
    if not skip:
        with stall.during("finish_grad_sync()"):
            finish(members(dense))
        dense.abort.finish_owed = False
