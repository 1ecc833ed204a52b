"""What every wrapper runs on: engines, their groups, and the calls between them and C++."""

from gradbuf._engine.engine import Engine, Settings
from gradbuf._engine.group import EngineGroup, finish
from gradbuf._engine.registry import live, owner_of
from gradbuf._engine.report import BucketReport, Report, make_report
