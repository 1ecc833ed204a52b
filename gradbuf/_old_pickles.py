"""Keeps the pickles of earlier releases loadable. They name classes by the paths they had then.

Whenever a class that can be pickled moves or is renamed, add its old path to `_MOVED`. If that
module still exists it must be imported by then, or an empty one would take its name.
"""

import sys
import types

import torch

from gradbuf._buffers import BucketCaps, Shard
from gradbuf._comm import ModelPosition
from gradbuf._ddp.wrapper import DistributedDataParallel
from gradbuf._engine import BucketReport, Report
from gradbuf.integrations._lightning_shared import FrameworkScaler
from gradbuf.optim import DynamicLossScale
from gradbuf.optim._binding import Options

_MOVED: dict[str, dict[str, type]] = {
    "gradbuf._ddp": {"DistributedDataParallel": DistributedDataParallel},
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
    # A program that allows a class under weights_only=True thereby names only its present path.
    for _name in _classes.keys() & {"DynamicLossScale", "Report", "BucketReport"}:
        torch.serialization.add_safe_globals([(_classes[_name], f"{_path}.{_name}")])
