"""Carries gradbuf.install() into a new Python process, which finds this folder on PYTHONPATH.

Most such processes never train, so this imports neither torch nor gradbuf. It waits for the
program to do so, and gradbuf comes in when the first DistributedDataParallel is constructed.
"""

# The program may start tools that have an older Python of their own.
from __future__ import annotations

import importlib
import importlib.machinery
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any


def _construct(self: Any, *args: Any, **kwargs: Any) -> None:
    importlib.import_module("gradbuf._install.swap").construct(self, *args, **kwargs)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        kind = module.DistributedDataParallel
        _construct.__wrapped__ = kind.__init__  # type: ignore[attr-defined]
        kind.__init__ = _construct


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "torch.nn.parallel.distributed":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        assert spec is not None and spec.origin is not None
        spec.loader = _Loader(name, spec.origin)
        return spec


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder)
    _run_the_one_that_this_hides()
