"""gradbuf.install() for the length of a block, since ranks are shared with other tests."""

import contextlib
import os
from unittest import mock

from torch.nn.parallel import DistributedDataParallel

import gradbuf


@contextlib.contextmanager
def installed(**options):
    original = DistributedDataParallel.__init__
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(DistributedDataParallel, "__init__", original),
    ):
        gradbuf.install(**options)
        yield
