"""What gradbuf asks of torch.compile, without the seconds that importing it takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames = torch._C._dynamo.eval_frame

frame_compiler = _frames.get_eval_frame_callback


def skip_frames_of(function: Callable[..., Any]) -> None:
    """The compiler leaves the function's own frame alone, and compiles what it calls."""
    skip = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, skip)


def passed_over(function: _Function) -> _Function:
    """The same, and the compiler does not trace into it from a caller."""
    # The decorator alone is asked again at each call, which counts as a recompilation.
    skip_frames_of(function)
    return cast(_Function, torch._disable_dynamo(recursive=False)(function))
