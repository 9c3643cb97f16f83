"""The CUDA tests and then the op benchmarks, offline and within a deadline: `make gpu`.

Tests run in several processes, since compiling kernels takes most of their time. A process that crashes is started
again after the case that crashed it. Results go to JSON Lines files as they come.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import journal


def run_until_done(arguments: list[str], results: Path, log: Path, deadline: float) -> bool:
    """Whether pytest got through all its cases."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "benchmarks.journal", f"--journal={results}", *arguments]
    while (left := deadline - time.monotonic()) > 0:
        before = len(journal.read(results))
        with log.open("a") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
        try:
            code = process.wait(left)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            journal.mark_cut_off(results, process.pid)
            break
        if 0 <= code <= 5 or len(journal.read(results)) == before:  # pytest ended by itself, or is stuck
            return code in (0, 1, 5)
    return False


def summarise(name: str, results: Path, complete: bool) -> bool:
    entries = [entry for key, entry in journal.read(results).items() if key != "machine"]
    counts, bad = Counter(entry["outcome"] for entry in entries), ("failed", "crashed")
    for entry in [entry for entry in entries if entry["outcome"] in bad][:40]:
        print(f"{entry['outcome']}: {entry['id']}")
    print(f"{name}: {dict(counts)}{'' if complete else ', not finished'}; see {results}", flush=True)
    return complete and counts["passed"] > 0 and not any(counts[outcome] for outcome in bad)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/gpu"))
    parser.add_argument("--seconds", type=float, default=480, help="for both parts; the tests get at most half")
    parser.add_argument("--tests", default="tests", help="which tests; those marked cuda are run")
    parser.add_argument("--benchmarks", default="benchmarks/test_ops.py")
    arguments, start = parser.parse_args(), time.monotonic()
    arguments.output.mkdir(parents=True, exist_ok=True)
    tests, timings, log = (arguments.output / name for name in ("tests.jsonl", "benchmarks.jsonl", "pytest.log"))
    for old in (tests, timings, log):
        old.unlink(missing_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"

    shards = max((os.cpu_count() or 2) * 3 // 4, 1)
    selections = [[arguments.tests, "-m", "cuda and not slow", f"--shard={part}/{shards}"] for part in range(shards)]
    with ThreadPoolExecutor(shards) as pool:
        done = list(pool.map(lambda each: run_until_done(each, tests, log, start + arguments.seconds / 2), selections))
    passed = summarise("CUDA tests", tests, all(done))
    timed = summarise(
        "Benchmarks", timings, run_until_done([arguments.benchmarks], timings, log, start + arguments.seconds)
    )
    return 0 if passed and timed else 1


if __name__ == "__main__":
    sys.exit(main())
