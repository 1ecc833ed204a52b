"""What every wrapper does with its engines: the dense one, and then its experts' if it has any."""

from __future__ import annotations

from typing import Any

from torch import nn

from gradbuf import _engine, _outputs, _stall
from gradbuf._engine import Engine


def members(dense: Engine) -> list[Engine]:
    # A closed engine has no family, and its sequencer explains what happened.
    return dense.family or [dense]


def before_forward(dense: Engine, module: nn.Module) -> bool:
    """Returns whether there is anything to train."""
    dense.end_aborted_step()
    dense.inventory.check_no_new_parameters(module)
    for engine in members(dense):
        engine.channel.follow_timeout()
    return any([e.channel.sequencer.prepare_forward(e.reducer) for e in members(dense)])


def after_forward(dense: Engine, output: Any, training: bool) -> Any:
    output, tensors = _outputs.entry_points(output, training)
    for engine in members(dense):
        engine.channel.sequencer.mark_outputs(engine.reducer, tensors)
    return output


def zero(dense: Engine) -> None:
    for engine in members(dense):
        engine.end_aborted_step()
        engine.channel.sequencer.zero(engine.reducer)


def abort(dense: Engine) -> None:
    with _stall.during("backward(), finish_grad_sync() or abort_step()"):
        dense.channel.sequencer.abort(dense.reducer)


def finish_sync(dense: Engine) -> None:
    skip, dense.abort.finish_owed = dense.aborted and dense.abort.finish_owed, False
    if not skip:
        with _stall.during("finish_grad_sync()"):
            _engine.finish(members(dense))
        dense.abort.finish_owed = False
