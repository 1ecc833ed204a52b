"""The one save that this process may be finishing in the background.

Its error is raised by its future. If nobody asks that, the next save or load raises it, and failing
those the process exits with status 1.
"""

import atexit
import ctypes
import functools
import logging
import os
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch.distributed as dist

from gradbuf._errors import cause_of


class _Save(Future[None]):
    def __init__(self, root: Path, finish: Callable[[], None]) -> None:
        super().__init__()
        # The other ranks wait for this one's part, so it cannot be cancelled.
        self.set_running_or_notify_cancel()
        self._root = root
        self._failure: str | None = None
        self._asked = False
        # A thread inherits `daemon`, and exit must wait for this one.
        threading.Thread(target=self._run, args=[finish], name="gradbuf save", daemon=False).start()

    def _run(self, finish: Callable[[], None]) -> None:
        try:
            finish()
        except BaseException as error:
            self._failure = f"the background save to {self._root} failed: {cause_of(error)}"
            # The caller may not ask for hours.
            logging.getLogger("gradbuf").error("gradbuf: %s", self._failure)
            self.set_exception(error)
        else:
            self.set_result(None)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._asked = True
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    @property
    def unreported(self) -> str | None:
        return None if self._asked else self._failure


_last: _Save | None = None


def start(root: Path, finish: Callable[[], None]) -> Future[None]:
    global _last
    _wait_before_shutdowns()
    _last = _Save(root, finish)
    return _last


def wait() -> None:
    # Not join(), which takes the thread for ended once Ctrl-C has interrupted it.
    if _last is not None:
        futures.wait([_last])


def _forget() -> _Save | None:
    global _last
    save, _last = _last, None
    return save


def settle() -> None:
    """Waits, and raises the save's error unless its future has been asked for it."""
    wait()
    if (save := _forget()) is not None and (failure := save.unreported):
        raise RuntimeError(failure) from save.exception()


@functools.cache
def _wait_before_shutdowns() -> None:
    """destroy_process_group() calls shutdown(). A script may read its checkpoint after that."""
    groups: Any = dist.ProcessGroup
    real_shutdown = groups.shutdown

    # Under another name, pybind11 would take it for a subclass's override.
    def shutdown(self: dist.ProcessGroup) -> None:
        wait()
        real_shutdown(self)

    groups.shutdown = shutdown


@atexit.register
def _fail_the_process_if_unreported() -> None:
    wait()
    if _last is not None and _last.unreported:
        # Python ignores what an exit handler raises, and os._exit() would skip the other handlers
        # and lose unflushed files. So the C library is told to call _exit(1) after Python's end.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


os.register_at_fork(after_in_child=_forget)
