"""fp32 gradient buckets for data-parallel training. Only the names in `__all__` are public."""

from gradbuf._ddp import DistributedDataParallel
from gradbuf._report import BucketReport, Report

__version__ = "0.1.0"
__all__ = ["BucketReport", "DistributedDataParallel", "Report"]
