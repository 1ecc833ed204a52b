"""Counts the tests from the journal of a run, which may have been cut short."""

from __future__ import annotations

import json
from pathlib import Path

JOURNAL = "journal.jsonl"


class Tally:
    def __init__(self, folder: Path) -> None:
        self.total = 0
        self.failures: dict[str, str] = {}
        self._states: dict[str, str] = {}
        journal = folder / JOURNAL
        # What follows the last line end was being written at the kill.
        *lines, _ = (journal.read_text() if journal.exists() else "").split("\n")
        for entry in map(json.loads, lines):
            event, test = entry["event"], entry["test"]
            if event == "collected":
                self.total += entry["count"]
            elif test not in self.failures:
                # A file that cannot be imported counts as one test.
                self.total += event == "uncollected"
                self._states[test] = event
                if event == "failed":
                    self.failures[test] = entry["why"]

    def named(self, state: str) -> list[str]:
        return [test for test, found in self._states.items() if found == state]

    def counts(self) -> str:
        if not self.total:
            return "Tests: none was collected"
        return (
            f"Tests: {len(self.named('passed'))} passed, {len(self.failures)} failed, "
            f"{len(self.named('skipped'))} skipped, {len(self.named('started'))} cut off, "
            f"{self.total - len(self._states)} not reached, of {self.total}"
        )

    def details(self) -> list[str]:
        cut_off = [f"CUT OFF {test}" for test in self.named("started")]
        return cut_off + [f"FAILED {test}: {why}" for test, why in self.failures.items()]
