"""A pytest plugin that ends a worker which can run no further test. xdist then starts another."""

from __future__ import annotations

import faulthandler
import os
import sys
from collections.abc import Generator

import pytest

LONG_TESTS_GET = 3
_STDERR = pytest.StashKey[int]()


def pytest_configure(config: pytest.Config) -> None:
    # pytest redirects the descriptor itself while a test runs.
    config.stash[_STDERR] = os.dup(2)


def pytest_itemcollected(item: pytest.Item) -> None:
    if not item.get_closest_marker("timeout"):
        long = item.get_closest_marker("heavy") or "fuzz" in item.path.name
        seconds = item.config.getoption("--timeout") * (LONG_TESTS_GET if long else 1)
        item.add_marker(pytest.mark.timeout(seconds))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """pytest-timeout's signal cannot end a wait inside the driver, or Hypothesis's shrinking."""
    marker = item.get_closest_marker("timeout")
    if seconds := marker.args[0] if marker.args else marker.kwargs["timeout"]:
        stderr = item.config.stash[_STDERR]
        faulthandler.dump_traceback_later(1.1 * seconds + 3, exit=True, file=stderr)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call


@pytest.hookimpl(specname="pytest_runtest_teardown")
def pytest_runtest_teardown_after_a_fault() -> None:
    """After an illegal access, every later CUDA call of the process fails."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
