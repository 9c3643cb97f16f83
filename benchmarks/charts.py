"""The report's pictures."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def _save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90, bbox_inches="tight")


def speedups(rows: list[tuple[Any, ...]], hardware: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4))
    axes, places = figure.subplots(), range(len(rows))
    for shift, column, label in ((-0.2, 2, "against what users run"), (0.2, 3, "against the fastest peer in the run")):
        medians = [statistics.median(row[column]) for row in rows]
        bars = axes.barh([place + shift for place in places], medians, 0.4, label=label)
        axes.bar_label(bars, fmt="%.2fx", padding=2, fontsize=8)
    axes.set_yticks(places, [f"{row[0]}, {row[1]}" for row in rows])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel=f"times as fast in the median case, on {hardware}")
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    _save(figure, path)


def accuracies(runs: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(6, 4))
    axes = figure.subplots()
    axes.barh(list(runs), [100 * statistics.mean(values) for values in runs.values()], color="lightsteelblue")
    for name, values in runs.items():
        axes.plot([100 * value for value in values], [name] * len(values), "k.")
    axes.axvline(10, color="black", linewidth=0.8)
    axes.set(xlabel="held-out accuracy, %: the mean, and a dot for each seed", xlim=(0, 100))
    axes.invert_yaxis()
    _save(figure, path)


def curves(runs: dict[str, dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(8, 2.6))
    for axes, (precision, back_ends) in zip(figure.subplots(1, len(runs), sharey=True), runs.items(), strict=True):
        for (name, run), style in zip(back_ends.items(), ("-", "--"), strict=True):
            axes.plot(run["losses"], style, label=name, linewidth=1)
        axes.set(title=precision, xlabel="step", ylabel="loss")
        axes.legend(frameon=False)
    _save(figure, path)
