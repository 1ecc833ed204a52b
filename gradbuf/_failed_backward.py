"""Holds a backward's exception back until the reducer has put `.grad` in order.

On a device that happens on autograd's own thread, and could undo the user's zero_grad().
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from gradbuf import _C, _compiler


@functools.cache
def watch() -> None:
    run = torch.autograd._engine_run_backward

    @functools.wraps(run)
    def run_and_settle(*args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except Exception:
            _C.await_failed_tasks()
            raise

    _compiler.skip_frames_of(run_and_settle)
    torch.autograd._engine_run_backward = run_and_settle
