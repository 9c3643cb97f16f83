"""`make gpu`: what ten minutes on a card can show, most telling first, offline and within a deadline.

Tests run in several processes, since compiling kernels takes most of their time. A process that crashes is started
again after the case that crashed it. Results go to files as they come, and a part that fails stops no other.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import journal

_LLAVA_7B = {"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32064}}


class Outcome(NamedTuple):
    code: int | None  # None if the deadline ended the process
    process: int


def run_command(command: list[str], log: Path, deadline: float, **environment: str) -> Outcome:
    with log.open("a") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, start_new_session=True, env=os.environ | environment
        )
    try:
        return Outcome(process.wait(max(deadline - time.monotonic(), 0)), process.pid)
    except subprocess.TimeoutExpired:
        return Outcome(None, process.pid)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_until_done(arguments: list[str], results: Path, log: Path, deadline: float) -> bool:
    """Whether pytest got through all its cases."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "benchmarks.journal", f"--journal={results}", *arguments]
    command.append("--continue-on-collection-errors")  # a file that can't be imported fails alone
    while time.monotonic() < deadline:
        before = len(journal.read(results))
        code, process = run_command(command, log, deadline)
        if code is None:
            journal.mark_cut_off(results, process)
            break
        if 0 <= code <= 5 or len(journal.read(results)) == before:  # pytest ended by itself, or is stuck
            return code in (0, 1, 5)
    return False


def run_shards(arguments: list[str], shards: int, results: Path, log: Path, deadline: float) -> bool:
    """The same, with the cases split among several processes."""
    parts = [[*arguments, f"--shard={part}/{shards}"] for part in range(shards)]
    with ThreadPoolExecutor(shards) as pool:
        return all(list(pool.map(lambda each: run_until_done(each, results, log, deadline), parts)))


def summarise(name: str, results: Path, complete: bool) -> bool:
    entries = [entry for key, entry in journal.read(results).items() if key != "machine"]
    counts, bad = Counter(entry["outcome"] for entry in entries), ("failed", "crashed")
    for entry in [entry for entry in entries if entry["outcome"] in bad][:40]:
        print(f"{entry['outcome']}: {entry['id']}")
    print(f"{name}: {dict(counts)}{'' if complete else ', not finished'}; see {results}", flush=True)
    return complete and counts["passed"] > 0 and not any(counts[outcome] for outcome in bad)


class Part(NamedTuple):
    name: str
    output: Path
    deadline: float
    arguments: argparse.Namespace

    def fresh(self, suffix: str) -> Path:
        path = self.output / f"{self.name}{suffix}"
        path.unlink(missing_ok=True)
        return path

    def tests(self, *selection: str, shards: int = 1) -> bool:
        results, log = self.fresh(".jsonl"), self.fresh(".log")
        return summarise(self.name, results, run_shards(list(selection), shards, results, log, self.deadline))

    def command(self, *command: str, suffix: str = "", **environment: str) -> bool:
        code, _ = run_command(list(command), log := self.fresh(f"{suffix}.log"), self.deadline, **environment)
        state = "not finished" if code is None else "passed" if code == 0 else f"failed with exit code {code}"
        print(f"{self.name}{suffix}: {state}; see {log}", flush=True)
        return code == 0


def _values(part: Part) -> bool:
    selection = ["tests/card/test_values.py", "tests/ops/test_tiles.py", "-m", "cuda"]
    return part.tests(*selection, shards=min(part.arguments.processes, 6))  # the fp64 references take much memory


def _models(part: Part) -> bool:
    return part.tests("tests/card/test_models.py", shards=min(part.arguments.processes, 4))


def _bench(part: Part) -> bool:
    (folder := part.output / "llava-7b").mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_LLAVA_7B))
    options = ["--random-weights", "--rounds=3", "--max-new-tokens=8", "--visual-experts", "--merge-window=2"]
    return part.command(
        sys.executable, "-m", "mmkernels", "bench", str(folder), *options, f"--json={part.fresh('.json')}"
    )


def _sanitizer(part: Part) -> bool:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if not (sanitizer := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)):
        print(f"{part.name}: skipped, since compute-sanitizer is neither on the PATH nor in {toolkit}", flush=True)
        return True

    def run(tool: str) -> bool:
        command = [sanitizer, "--tool", tool, "--error-exitcode", "1", sys.executable, "-m", "tests.support.real_calls"]
        # Without torch's cache, each tensor is an allocation of its own, so an access just past it is seen.
        return part.command(*command, suffix=f"-{tool}", PYTORCH_NO_CUDA_MEMORY_CACHING="1", MMKERNELS_VERIFY="0")

    with ThreadPoolExecutor() as pool:
        return all(list(pool.map(run, ("memcheck", "racecheck"))))


def _tuning(part: Part) -> bool:
    """The winners go beside the other results, so that the later parts still run the shipped tables."""
    return part.command(sys.executable, "-m", "mmkernels", "tune", MMKERNELS_TABLES=str(part.output / "tables"))


def _tests(part: Part) -> bool:
    selection = [part.arguments.tests, "-m", "cuda and not slow", "--ignore=tests/card", "--ignore=tests/null_gpu"]
    return part.tests(*selection, shards=part.arguments.processes)


def _benchmarks(part: Part) -> bool:
    return part.tests(part.arguments.benchmarks)


# name: what runs it, and its share of the time. What a part leaves is shared among the later ones.
PARTS: dict[str, tuple[Callable[[Part], bool], int]] = {
    "values": (_values, 4),
    "models": (_models, 3),
    "bench": (_bench, 2),
    "sanitizer": (_sanitizer, 2),
    "tuning": (_tuning, 4),
    "tests": (_tests, 3),
    "benchmarks": (_benchmarks, 1),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/gpu"))
    parser.add_argument("--seconds", type=float, default=520, help="for all parts")
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS), help="which parts to run")
    parser.add_argument("--processes", type=int, default=max((os.cpu_count() or 2) * 3 // 4, 1))
    parser.add_argument("--tests", default="tests", help="which small tests; those marked cuda are run")
    parser.add_argument("--benchmarks", default="benchmarks/test_ops.py")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"

    end, passed = time.monotonic() + arguments.seconds, []
    chosen = [(name, *PARTS[name]) for name in PARTS if name in arguments.only]
    for index, (name, run, share) in enumerate(chosen):
        now, shares = time.monotonic(), sum(later for _, _, later in chosen[index:])
        passed.append(run(Part(name, arguments.output, now + (end - now) * share / shares, arguments)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
