"""The report's pictures."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.report.headline import Row


def _save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90, bbox_inches="tight")


def speedups(rows: list[Row], hardware: str, path: Path) -> None:
    """A dot at the median of each row, on a line from its worst process and case to its best."""
    figure = Figure(figsize=(6.5, 0.9 + 0.3 * len(rows)))
    axes = figure.subplots()
    series = (
        ("against stock", -0.15, "tab:blue", [row.against_today for row in rows]),
        ("against the fastest peer", 0.15, "tab:orange", [row.against_fastest for row in rows]),
    )
    for label, shift, color, standings in series:
        measured = {place + shift: standing for place, standing in enumerate(standings) if standing.ratios}
        for place, standing in measured.items():
            axes.hlines(place, min(map(min, standing.ratios)), max(map(max, standing.ratios)), color)
        middles = [statistics.median(standing.medians) for standing in measured.values()]
        axes.plot(middles, list(measured), "o", color=color, markersize=5, label=label)
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel=f"times as fast: median and range, on {hardware}")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 1.5, 2, 3, 5, 7)), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="y", color="0.93")
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    _save(figure, path)


def curves(runs: dict[str, dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(8, 2.6))
    for axes, (precision, back_ends) in zip(figure.subplots(1, len(runs), sharey=True), runs.items(), strict=True):
        for (name, run), style in zip(back_ends.items(), ("-", "--"), strict=True):
            axes.plot(run["losses"], style, label=name, linewidth=1)
        axes.set(title=precision, xlabel="step", ylabel="loss")
        axes.legend(frameon=False)
    _save(figure, path)
