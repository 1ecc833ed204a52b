"""Puts gradbuf in place of torch's DistributedDataParallel, in a program that was not edited."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from gradbuf._install import swap
from gradbuf._install.options import Options

_STARTUP = str(Path(__file__).with_name("startup"))


def install(
    *,
    report: bool = False,
    bucket_cap_mb: float | None = None,
    wire_dtype: torch.dtype | None = None,
    fp32_grads: bool = False,
    shard_grads: bool = False,
    ignored_params: Sequence[str] = (),
    direct_grad_params: Sequence[str] = (),
) -> None:
    """From now on, constructing torch's DistributedDataParallel gives gradbuf's.

    That holds in this process and in the Python processes that it starts. The keywords are those of
    gradbuf.DistributedDataParallel, and replace the program's. A later call replaces them all.

    Args:
        report: rank 0 prints each wrapper's report when the wrapper ends, at the latest at exit.
    """
    flags = {"fp32_grads": fp32_grads, "shard_grads": shard_grads}
    names = {"ignored_params": ignored_params, "direct_grad_params": direct_grad_params}
    Options.checked(report, bucket_cap_mb, wire_dtype, flags, names).export()
    # A rank that the program starts itself must not be left with torch's, which would never answer.
    path = os.environ.get("PYTHONPATH")
    # An empty entry is the current folder, and an empty variable has no entry.
    others = path.split(os.pathsep) if path else []
    folders = [_STARTUP, *(folder for folder in others if folder != _STARTUP)]
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    nn.parallel.DistributedDataParallel.__init__ = swap.construct  # type: ignore[method-assign]
