"""Ends the sync that torch's pipelining asks for, where no backward does.

A schedule that splits backward into its input and weight parts assigns `.grad` itself. Its stage
must be reduced before the user clips or unscales, and the optimizer's step is too late for that.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from gradbuf._comm import stall
from gradbuf._engine.engine import Engine, finish


@functools.cache
def _extend(stages: Any) -> None:
    perform_reduce_grad = stages.perform_reduce_grad

    @functools.wraps(perform_reduce_grad)
    def finish_first(stage: Any, *args: Any, **kwargs: Any) -> Any:
        engine = vars(stage.submod).get("_engine")
        if isinstance(engine, Engine) and engine.reducer.sync_next_backward:
            with stall.during("the schedule's step()"):
                finish(engine.family)
        return perform_reduce_grad(stage, *args, **kwargs)

    stages.perform_reduce_grad = finish_first


def follow_schedules() -> None:
    """Importing the package takes a second, and a program that runs a schedule has done so."""
    if (module := sys.modules.get("torch.distributed.pipelining.stage")) is not None:
        _extend(module._PipelineStageBase)
