"""A pytest plugin that writes down each event at once, so that pytest can be killed at any time."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import pytest

from checkup.tally import JOURNAL

FAILURES = "failures.log"


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _append(self, name: str, text: str) -> None:
        with (self._folder / name).open("a", errors="replace") as file:
            file.write(text + "\n")

    def _note(self, event: str, test: str, **more: object) -> None:
        self._append(JOURNAL, json.dumps({"event": event, "test": test, **more}))

    def _note_failure(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        crash = getattr(report.longrepr, "reprcrash", None)
        lines = (crash.message if crash else report.longreprtext).strip().splitlines()
        self._note("failed", report.nodeid, why="".join(lines[-1:]).strip()[:160])
        parts = [f"==== {report.nodeid}", report.longreprtext, report.capstdout, report.capstderr]
        self._append(FAILURES, "\n".join(filter(None, parts)))

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        if not (self._folder / "order.log").exists():
            self._append("order.log", "\n".join(ids))
            self._note("collected", "", count=len(ids))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._note("uncollected", report.nodeid)
            self._note_failure(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._note("started", nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._note_failure(report)
        elif report.skipped or report.when == "call":
            self._note(report.outcome, report.nodeid, seconds=round(report.duration, 2))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="a folder for the record of the run")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Journal(config.getoption("--journal")))
