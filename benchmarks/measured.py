"""A results file: a line for the machine, and then one for each case in each process."""

import json
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import journal
from benchmarks.timing import OURS

Entry = dict[str, Any]
LEAST_PROCESSES = 3  # a case that fewer have passed is not published


class Case(NamedTuple):
    name: str  # as pytest has it, such as "test_merge[fp32-tiny, 1, 2, forward]"
    runs: list[Entry]  # one for each process

    @property
    def parameters(self) -> str:
        return re.sub(r"(fp32|bf16)-", r"\1, ", self.name.partition("[")[2].removesuffix("]"))

    def providers(self, figure: str = "seconds") -> list[str]:
        """Those that have this figure in every process."""
        return [name for name in self.runs[0].get(figure, ()) if all(run[figure].get(name) for run in self.runs)]

    def peers(self) -> list[str]:
        return [name for name in self.providers() if not name.startswith(OURS)]

    def values(self, provider: str, figure: str = "seconds") -> list[float]:
        return [run[figure][provider] for run in self.runs] if provider in self.providers(figure) else []

    def median(self, provider: str, figure: str = "seconds") -> float | None:
        return statistics.median(values) if (values := self.values(provider, figure)) else None

    def fastest(self, peers: Iterable[str], figure: str = "seconds") -> str | None:
        present = [name for name in peers if name in self.providers(figure)]
        return min(present, key=lambda name: self.median(name, figure), default=None)

    def speedups(self, peers: Iterable[str], figure: str = "seconds", ours: str = OURS) -> list[float]:
        """In each process, the figure of the fastest of `peers` over ours. Empty if either side did not run."""
        peer = self.fastest(peers, figure)
        if peer is None or ours not in self.providers(figure):
            return []
        return [run[figure][peer] / run[figure][ours] for run in self.runs]


class Results(NamedTuple):
    machine: Entry
    cases: list[Case]
    failed: list[str]

    def matching(self, pattern: str) -> list[Case]:
        return [case for case in self.cases if re.search(pattern, case.name)]

    def of(self, test: str) -> list[Case]:
        return self.matching(rf"^{test}(\[|$)")


def read(path: Path, least_processes: int = LEAST_PROCESSES) -> Results:
    machine, *entries = map(json.loads, path.read_bytes().splitlines())
    runs: dict[str, list[Entry]] = {}
    for entry in entries:
        runs.setdefault(entry["id"].rpartition("::")[2], []).append(entry)
    failed = [name for name, found in runs.items() if any(run["outcome"] != "passed" for run in found)]
    cases = [Case(name, found) for name, found in runs.items() if len(found) >= least_processes and name not in failed]
    return Results(machine, cases, failed)


def write(journals: Iterable[Path], path: Path) -> None:
    """Joins the journals of several processes. Skipped and cut-off cases are dropped, and so are tracebacks."""
    machines, entries = [], []
    for found in map(journal.read, journals):
        if "machine" in found:
            machines.append(found.pop("machine"))
        for entry in found.values():
            if entry["outcome"] == "passed":
                entries.append(entry)
            elif entry["outcome"] in ("failed", "crashed"):
                entries.append({"id": entry["id"], "outcome": entry["outcome"]})
    if entries and machines:
        commits = ", ".join(dict.fromkeys(machine["commit"] for machine in machines))
        path.write_text("".join(json.dumps(line) + "\n" for line in (machines[0] | {"commit": commits}, *entries)))
