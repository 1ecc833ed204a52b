"""fp32 gradient buckets for data-parallel training. Only the names in `__all__` are public."""

from gradbuf import _old_pickles, optim  # noqa: F401
from gradbuf._checkpoint import latest_checkpoint, load_checkpoint, save_checkpoint
from gradbuf._comm import ParallelGroups, parallel_groups
from gradbuf._ddp.wrapper import DistributedDataParallel
from gradbuf._engine import BucketReport, Report
from gradbuf._install import install

__version__ = "0.1.0"
__all__ = [
    "BucketReport",
    "DistributedDataParallel",
    "ParallelGroups",
    "Report",
    "install",
    "latest_checkpoint",
    "load_checkpoint",
    "optim",
    "parallel_groups",
    "save_checkpoint",
]
