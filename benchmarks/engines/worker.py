"""An engine in a process of its own, which keeps its memory and its thread pool apart from the others'."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Protocol

from benchmarks.engines.request import Answer, Request


class Engine(Protocol):
    arithmetic: str  # what it stores and what it computes in, on this CPU

    def answer(self, count: int) -> Answer: ...


_engine: Engine


def _load(module: str, precision: str, threads: int, options: dict[str, bool]) -> str:
    global _engine
    _engine = import_module(f"benchmarks.engines.{module}").Engine(Request.load(), precision, threads, **options)
    return _engine.arithmetic


def _answer(count: int) -> Answer:
    return _engine.answer(count)


def _peak_bytes() -> int:
    # getrusage's peak would start from the parent's.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


class Worker:
    """Starts loading the `Engine` of `module` at once. `options` go to its constructor."""

    def __init__(self, module: str, precision: str, threads: int, **options: bool) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._loaded = self._process.submit(_load, module, precision, threads, options)

    def arithmetic(self) -> str:
        """Waits until the engine is loaded."""
        return self._loaded.result()

    def answer(self, count: int) -> Answer:
        """`count` greedy tokens, timed inside the engine's process."""
        return self._process.submit(_answer, count).result()

    def peak_bytes(self) -> int:
        """The most resident memory that the process has had, with its libraries, weights and loading."""
        return self._process.submit(_peak_bytes).result()

    def close(self) -> None:
        self._process.shutdown()
