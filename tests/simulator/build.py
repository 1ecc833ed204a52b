"""Compiles csrc/ for the torch that is running, once, and loads it."""

import functools
import hashlib
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

from gradbuf import _build

_SOURCES = Path(__file__).parent / "csrc"


def folder() -> Path:
    digest = hashlib.sha256(torch.version.git_version.encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    python = sysconfig.get_config_var("SOABI")
    name = f"simulator-{torch.__version__}-{python}-{digest.hexdigest()[:16]}"
    return _build.cached_build().with_name(name)


@functools.cache
def load() -> ModuleType:
    simulator = _build.Extension("simulator_C", [_SOURCES / "python.cpp"], ["-O1"], "the simulator")
    return simulator.load(folder())
