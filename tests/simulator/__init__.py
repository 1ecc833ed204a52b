"""A torch accelerator named "sim", in host memory. docs/simulator.md says what it can show."""

from simulator.counting import count
from simulator.device import DEVICE, install
from simulator.hazards import assert_no_hazard, excusing, no_host_waits, take_hazards

__all__ = [
    "DEVICE",
    "assert_no_hazard",
    "count",
    "excusing",
    "install",
    "no_host_waits",
    "take_hazards",
]
