"""torch's own tests of DDP, with gradbuf installed. `make test-torch-ddp` runs this file."""

import unittest
import warnings

import pytest
from support.installed import installed
from torch_suite import on_cpu
from torch_suite.left_out import reason_to_leave_out

POOL = "torch's tests"


def run(rank, name):
    """Returns the reason for which torch skips it, if it does."""
    warnings.resetwarnings()
    try:
        with installed():
            on_cpu.run(name, rank)
    except unittest.SkipTest as skip:
        return str(skip)
    return None


@pytest.mark.parametrize("name", on_cpu.tests_of_ddp())
def test_torchs(pools, name):
    if reason := reason_to_leave_out(name):
        pytest.skip(reason)
    if reason := pools.run(2, run, name=name)[0]:
        pytest.skip(f"torch skips it: {reason}")
