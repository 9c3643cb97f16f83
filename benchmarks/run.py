"""`make bench`: measures each part in several fresh processes, and writes this kind of machine's results file.

The most telling parts come first, and so do the cases within each. A process that runs out of time keeps the cases
that it finished, and the file is written after every part.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import journal, machine, measured, targets, turns
from benchmarks.engines.request import REQUEST_FILE
from benchmarks.gpu_run import run_shards, summarise


class Part(NamedTuple):
    files: list[str]
    share: int  # of the time. What a part leaves is shared among the later ones.
    shards: int = 1  # processes that split its cases


CPU_PARTS = {
    "generate": Part(["test_generate.py"], 55),
    "models": Part(["test_models.py"], 31),
    "ops": Part(["test_modules.py", "test_ops.py"], 10),
    "rest": Part(["test_methods.py", "test_towers.py"], 4),
}
GPU_PARTS = {
    "ops": Part(["test_modules.py", "test_ops.py"], 3, shards=4),
    "defaults": Part(["test_defaults.py"], 3),
    "methods": Part(["test_methods.py"], 3),
    "towers": Part(["test_towers.py"], 2, shards=5),
    "models": Part(["test_models.py"], 1, shards=5),
}
PARTS = GPU_PARTS if machine.DEVICE == "cuda" else CPU_PARTS


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=7200, help="for all parts and processes")
    parser.add_argument("--processes", type=int, default=measured.LEAST_PROCESSES)
    parser.add_argument(
        "--only", nargs="+", choices=list(PARTS), default=list(PARTS), help="the other parts keep their last figures"
    )
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="picks cases, as in pytest")
    parser.add_argument("--warm", action="store_true", help="only check values and fill the compiler's cache")
    parser.add_argument("--logs", type=Path, default=Path("build/bench"), help="for each process's journal and log")
    parser.add_argument("--output", type=Path, help="default: this kind of machine's file in benchmarks/results")
    arguments = parser.parse_args()
    if arguments.output is None:
        if not arguments.warm and (arguments.k or arguments.processes < measured.LEAST_PROCESSES):
            parser.error("-k, or fewer than three processes, would spoil the published file: add --output FILE")
        arguments.output = machine.RESULTS / f"{machine.kind()}.jsonl"
    return arguments


def _run_part(part: str, options: list[str], folder: Path, processes: int, deadline: float) -> bool:
    """Whether no case failed."""
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob(f"{part}-*"):
        old.unlink()
    files = [str(Path(__file__).with_name(name)) for name in PARTS[part].files]
    side_by_side = machine.DEVICE == "cuda"
    if side_by_side:
        os.environ[turns.FOLDER_VARIABLE] = str(folder.resolve())

    def run(number: int) -> bool:
        results, start = folder / f"{part}-{number + 1}.jsonl", time.monotonic()
        limit = deadline if side_by_side else start + (deadline - start) / (processes - number)
        complete = run_shards([*files, *options], PARTS[part].shards, results, results.with_suffix(".log"), limit)
        summarise(f"{results.stem}, {time.monotonic() - start:.0f} s", results, complete)
        return not any(entry.get("outcome") in ("failed", "crashed") for entry in journal.read(results).values())

    with ThreadPoolExecutor(processes if side_by_side else 1) as pool:
        return all(list(pool.map(run, range(processes))))


def main() -> int:
    arguments = _arguments()
    end, passed = time.monotonic() + arguments.seconds, True
    os.environ["MMKERNELS_TABLES"] = str(arguments.logs.resolve() / "no-tables")  # the defaults are what is measured
    parts = [part for part in PARTS if part in arguments.only]
    if "generate" in parts and not REQUEST_FILE.exists():
        subprocess.run([sys.executable, "-m", "benchmarks.engines.prepare"], check=True)
    for index, part in enumerate(parts):
        now, shares = time.monotonic(), [PARTS[later].share for later in parts[index:]]
        deadline, options = now + (end - now) * shares[0] / sum(shares), ["-k", arguments.k]
        if arguments.warm:
            passed &= _run_part(part, [*options, "--benchmark-disable"], arguments.logs / "warm", 1, deadline)
        else:
            passed &= _run_part(
                part, options, folder := arguments.logs / arguments.output.stem, arguments.processes, deadline
            )
            measured.write(
                [path for name in PARTS for path in sorted(folder.glob(f"{name}-*.jsonl"))], arguments.output
            )
    if not arguments.warm and arguments.output.exists():
        print(targets.summary(measured.read(arguments.output, arguments.processes)))
        print(f"Wrote {arguments.output}; `python -m benchmarks.report` updates the docs")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
