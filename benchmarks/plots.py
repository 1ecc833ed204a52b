"""Draws the ratios and the timeline."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from results import Table

_COLOURS = {"backward": "#999999", "collective": "#0072b2", "exposed": "#d55e00"}


def _variant(table: Table, name: str) -> str:
    variant = name.removeprefix("gradbuf").strip(", ")
    return "" if variant in table.title else f", {variant}"


def _ratios(tables: Sequence[Table], heading: str) -> Figure | None:
    bars = [(t, row) for t in tables for row in t.rows if row.ratio and row.target]
    if not bars:
        return None
    figure = Figure(figsize=(10, 1.2 + 0.26 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, (_, row) in enumerate(bars):
        low, median, high = row.ratio.low, row.ratio.median, row.ratio.high
        colour = _COLOURS["collective" if median <= 1 else "exposed"]
        axes.barh(place, median, xerr=[[median - low], [high - median]], color=colour)
    axes.axvline(1, color="black", linestyle=":")
    labels = [f"{t.title}{_variant(t, row.name)}: {row.ratio.median:.2f}" for t, row in bars]
    axes.set_yticks(range(len(bars)), labels, fontsize=8)
    axes.set_ylim(len(bars) - 0.5, -0.5)
    figure.supxlabel("time as a ratio to the baseline, with quartiles", fontsize=10)
    figure.suptitle(heading)
    return figure


def _timeline(table: Table) -> Figure:
    figure = Figure(figsize=(9, 2.4 * len(table.timelines)), layout="constrained")
    panels = figure.subplots(len(table.timelines), sharex=True, squeeze=False)[:, 0]
    for axes, (name, spans) in zip(panels, table.timelines.items(), strict=True):
        sent = 0
        for span in spans:
            sent += span.lane == "collective"
            place = sent if span.lane == "collective" else 0
            width = span.end_ms - span.start_ms
            axes.barh(place, width, left=span.start_ms, color=_COLOURS[span.lane])
        axes.set_yticks([0, (1 + sent) / 2], ["backward, then\nexposed time", "collectives"])
        axes.invert_yaxis()
        axes.set_title(name, loc="left")
    panels[-1].set_xlabel("ms")
    return figure


def draw(tables: Sequence[Table], out: Path) -> None:
    apart = {
        "steps": "Whole steps",
        "gpt2": "Whole steps of GPT-2",
        "slow-link": "Whole steps at 1 Gbit/s",
        "narrow-wire": "A bf16 wire against an fp32 wire, at 1 Gbit/s",
    }
    figures = {"ratios": _ratios([t for t in tables if t.case not in apart], "Ratios")}
    for case, heading in apart.items():
        figures[case] = _ratios([table for table in tables if table.case == case], heading)
    figures |= {table.case: _timeline(table) for table in tables if table.timelines}
    for name, figure in figures.items():
        if figure is not None:
            figure.savefig(out / f"{name}.png", dpi=100)
