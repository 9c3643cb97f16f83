"""Figures as Markdown."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def duration(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def megabytes(size: float | None) -> str:
    return "" if size is None else f"{size / 1e6:,.0f}"


def span(ratios: Sequence[float]) -> str:
    """The range over several cases."""
    return " to ".join(dict.fromkeys(f"{ratio:.2f}x" for ratio in (min(ratios), max(ratios)))) if ratios else ""


def with_range(values: Sequence[float], style: str = ".2f", unit: str = "x") -> str:
    """One case's median, and its range over the processes."""
    if not values:
        return ""
    return f"{statistics.median(values):{style}}{unit} ({min(values):{style}} to {max(values):{style}})"


def machine_line(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['hardware']}; {versions}; commit {machine['commit']}"
