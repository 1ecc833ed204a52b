"""Requests to a store that give up. Its own timeout does not end a request to a frozen node."""

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import torch.distributed as dist

_Answer = TypeVar("_Answer")

GONE = (
    "The store does not answer. Unless the launcher hosts it, rank 0 does and has exited or is "
    "frozen, so look at its output."
)


def send(request: Callable[[], _Answer]) -> Future[_Answer]:
    answer: Future[_Answer] = Future()

    def run() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)

    try:
        # Not an executor's thread, which exit would wait for.
        threading.Thread(target=run, name="gradbuf store request", daemon=True).start()
    except RuntimeError:
        # Early 3.12 releases of Python start none after the main thread, which a save may outlive.
        run()
    return answer


def ask(request: Callable[[], _Answer], seconds: float) -> _Answer:
    answer = send(request)
    if not wait([answer], seconds).done:
        raise dist.DistStoreError(f"gradbuf: waited {seconds:.0f} s. {GONE}")
    return answer.result()


def appear(store: dist.Store, keys: list[str], seconds: float) -> bool:
    """Returns whether they did in time. Store.wait() would be deaf to Ctrl-C."""
    deadline = time.monotonic() + seconds
    pause = 0.0005
    while not ask(lambda: store.check(keys), seconds):
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.3, 0.1)
    return True


def look_up_once(
    store: dist.Store, key: str, look_up: Callable[[], list[int]], seconds: float
) -> list[int] | None:
    """The first rank to ask looks for all, so that the store's load grows only as the ranks do.

    None if that rank has not answered in time.
    """
    if store.add(f"{key}/asked", 1) == 1:
        store.set(key, json.dumps(look_up()))
    return json.loads(store.get(key)) if appear(store, [key], seconds) else None
