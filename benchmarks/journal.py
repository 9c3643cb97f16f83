"""A pytest plugin that writes each result as it comes, so that a crash or a deadline loses nothing.

With `--journal FILE`, cases that the file already has are skipped, so running again goes on after a crash.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks import machine


def read(path: Path) -> dict[str, dict[str, Any]]:
    """The last entry of each case. One that was started and never ended has the outcome "crashed"."""
    entries = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    return {entry["id"]: entry for entry in entries}


def mark_cut_off(path: Path, process: int) -> None:
    """For a process that was stopped on purpose: the case that it was in did not crash."""
    for entry in read(path).values():
        if entry.get("process") == process:
            _append(path, {"id": entry["id"], "outcome": "cut off"})


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="append one JSON line for each case to this file")
    parser.addoption("--shard", default="0/1", help="run only part i of n, as i/n")


def _append(path: Path | None, entry: dict[str, Any]) -> None:
    if path:
        with path.open("a") as file:
            file.write(json.dumps(entry) + "\n")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    (part, parts), path = map(int, config.getoption("shard").split("/")), config.getoption("journal")
    done = read(path) if path else {}
    items[:] = [item for item in items[part::parts] if item.nodeid not in done]
    if path and "machine" not in done:
        _append(path, {"id": "machine", **machine.describe()})


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Iterator[Any]:
    report = yield
    if report.failed:
        entry = {"id": collector.nodeid, "outcome": "failed", "error": report.longreprtext[-3000:]}
        _append(collector.config.getoption("journal"), entry)
    return report


def pytest_runtest_setup(item: pytest.Item) -> None:
    _append(item.config.getoption("journal"), {"id": item.nodeid, "outcome": "crashed", "process": os.getpid()})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Iterator[Any]:
    report = yield
    if report.when == "call" or not report.passed:
        details = getattr(getattr(item, "funcargs", {}).get("benchmark"), "extra_info", {})
        error = {"error": report.longreprtext[-3000:]} if report.failed else {}
        _append(item.config.getoption("journal"), {"id": item.nodeid, "outcome": report.outcome, **details, **error})
    if report.failed and item.config.getoption("journal") and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(70)  # the CUDA context is lost, and every later case would fail with it
    return report
