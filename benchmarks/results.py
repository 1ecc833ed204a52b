"""What a case reports, and how it is printed."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Spread:
    low: float
    median: float
    high: float

    @staticmethod
    def of(samples: Sequence[float]) -> Spread:
        return Spread(*statistics.quantiles(samples, n=4, method="inclusive"))

    def format(self, digits: int) -> str:
        return f"{self.median:.{digits}f} ({self.low:.{digits}f} to {self.high:.{digits}f})"


@dataclass
class Row:
    name: str
    ours: bool = False
    ms: Spread | None = None
    ratio: Spread | None = None
    """Over the rounds, each of which is compared with the baseline's turn in that round."""
    target: float | None = None
    skipped: str | None = None
    figures: dict[str, float] = field(default_factory=dict)
    """Further columns, by heading."""


@dataclass
class Span:
    lane: str
    start_ms: float
    end_ms: float


@dataclass
class Table:
    case: str
    title: str
    rows: list[Row]
    baseline: str | None = None
    note: str = ""
    setting: str = ""
    timelines: dict[str, list[Span]] = field(default_factory=dict)

    @staticmethod
    def from_json(data: dict[str, Any]) -> Table:
        rows = [
            Row(**row | {key: row[key] and Spread(**row[key]) for key in ("ms", "ratio")})
            for row in data["rows"]
        ]
        timelines = {
            name: [Span(**span) for span in spans] for name, spans in data["timelines"].items()
        }
        return Table(**data | {"rows": rows, "timelines": timelines})

    def __str__(self) -> str:
        columns = [_cells(row) for row in self.rows]
        headings = list(dict.fromkeys(heading for cells in columns for heading in cells))
        widths = {h: max(len(h), *(len(cells.get(h, "")) for cells in columns)) for h in headings}
        names = max((len(row.name) for row in self.rows), default=0)

        def line(name: str, cells: Mapping[str, str]) -> str:
            values = (cells.get(heading, "").rjust(widths[heading]) for heading in headings)
            return "   ".join([name.ljust(names), *values]).rstrip()

        lines = [f"== {self.case}: {self.title}", self.setting, line("", {h: h for h in headings})]
        for row, cells in zip(self.rows, columns, strict=True):
            skipped = f"{row.name.ljust(names)}   skipped: {row.skipped}"
            lines.append(skipped if row.skipped else line(row.name, cells))
        against = self.baseline and f"Ratios are to: {self.baseline}."
        return "\n".join(filter(None, [*lines, against, self.note]))


def _cells(row: Row) -> dict[str, str]:
    cells = {}
    if row.ms:
        cells["ms (quartiles)"] = row.ms.format(1 if abs(row.ms.median) >= 10 else 2)
    if row.ratio:
        cells["ratio (quartiles)"] = row.ratio.format(2)
    for heading, value in row.figures.items():
        cells[heading] = f"{value:,.{0 if value == int(value) else 1 if value >= 10 else 2}f}"
    if row.ratio and row.target:
        cells["target"] = (
            f"{row.target:.2f} {'met' if row.ratio.median <= row.target else 'MISSED'}"
        )
    return cells


def ratios(times: Sequence[float], baseline: Sequence[float]) -> Spread:
    """Over the rounds that both took part in."""
    # Once the bare model's time is subtracted, noise can leave a baseline at or below zero.
    return Spread.of([time / max(unit, 1e-6) for time, unit in zip(times, baseline, strict=False)])


def compare(
    case: str,
    title: str,
    times: Mapping[str, Sequence[float]],
    skipped: Mapping[str, str],
    targets: Mapping[str, float],
) -> Table:
    """Sets everything against the fastest peer."""
    best = next(iter(fastest_peers(times)), None)
    rows = [
        Row(
            name,
            is_ours(name),
            Spread.of(samples),
            ratios(samples, times[best]) if best else None,
            targets.get(name),
        )
        for name, samples in times.items()
    ]
    rows += [Row(name, is_ours(name), skipped=reason) for name, reason in skipped.items()]
    return Table(case, title, rows, best)


def fastest_peers(times: Mapping[str, Sequence[float]]) -> list[str]:
    """Those that took part in the most rounds, fastest first."""
    peers = {name: samples for name, samples in times.items() if not is_ours(name)}
    most = max(map(len, peers.values()), default=0)
    finalists = [name for name, samples in peers.items() if len(samples) == most]
    # By their share of each round, since a shared machine's speed drifts between rounds.
    totals = [sum(turns) for turns in zip(*map(peers.get, finalists), strict=True)]
    return sorted(finalists, key=lambda name: ratios(peers[name], totals).median)


def is_ours(name: str) -> bool:
    return name.startswith("gradbuf")
