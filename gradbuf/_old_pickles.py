"""Keeps the pickles of earlier releases loadable. They name classes by the paths they had then.

Whenever a class that can be pickled moves or is renamed, add its old path to `_MOVED`. If that
module still exists it must be imported by then, or an empty one would take its name.
"""

import sys
import types
from typing import Any

from gradbuf._buffers import BucketCaps, Shard
from gradbuf._comm import ModelPosition
from gradbuf._ddp.wrapper import DistributedDataParallel
from gradbuf._engine import BucketReport, Report, Settings
from gradbuf.integrations._lightning_shared import FrameworkScaler
from gradbuf.optim import DynamicLossScale
from gradbuf.optim._binding import Options


class _OldSettings(Settings):
    """Its `position` was called `place`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, position=state["place"])
        del vars(self)["place"]
        object.__setattr__(self, "__class__", Settings)


_MOVED: dict[str, dict[str, type]] = {
    "gradbuf._ddp": {"DistributedDataParallel": DistributedDataParallel},
    "gradbuf._engine": {"Settings": _OldSettings},
    "gradbuf._layout": {"BucketCaps": BucketCaps},
    "gradbuf._parallel": {"Place": ModelPosition},
    "gradbuf._report": {"BucketReport": BucketReport, "Report": Report},
    "gradbuf._slices": {"Slice": Shard},
    "gradbuf.integrations._lightning_shared": {"_Scaler": FrameworkScaler},
    "gradbuf.integrations._routing": {"HostScaler": FrameworkScaler},
    "gradbuf.optim._base": {"Options": Options},
    "gradbuf.optim._scaler": {"DynamicLossScale": DynamicLossScale},
}

for _path, _classes in _MOVED.items():
    vars(sys.modules.setdefault(_path, types.ModuleType(_path))).update(_classes)
