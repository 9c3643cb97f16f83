"""The sections of docs/results.md for the experiments that have a command and a JSON file of their own."""

import statistics
from collections.abc import Iterator
from itertools import product

from benchmarks.measured import Entry
from benchmarks.report.text import duration, machine_line, megabytes, table, with_range


def host_cost_section(result: Entry) -> Iterator[str]:
    yield (
        "## The host's time on the null GPU\n\n`python -m tests.null_gpu -m benchmarks.host_cost`: a default `patch`'s "
        "time over stock's, so **below 1x is better**. The kernels do nothing, so these are no GPU figures. A cell is "
        f"the median over {result['processes']} fresh processes and their range, in CPU time. Qwen's patch embedding "
        f"is a linear layer on both sides. {machine_line(result['machine'])}."
    )
    columns = list(product((False, True), (False, True)))
    cells: dict[str, dict[tuple[bool, bool], str]] = {}
    for row in result["rows"]:
        name = f"{row['model']}, {row['work'].replace('1 views', '1 view')}"
        cells.setdefault(name, {})[row["training"], row["autocast"]] = with_range([row["ratio"], *row["range"]])
    rows = [[name, *(found.get(column, "") for column in columns)] for name, found in cells.items()]
    yield table(["model", "inference, bf16", "inference, autocast", "training, bf16", "training, autocast"], rows)


def data_section(result: Entry) -> Iterator[str]:
    yield (
        "## Large training data\n\n`python -m benchmarks.data_scale`: from starting `mmkernels train` to the end of "
        f"its first step, with the {result['start']} model and one JSON file. {machine_line(result['machine'])}."
    )
    rows = [
        [f"{size['records']:,}", f"{size['file_mb']:,}"]
        + [f"{size[run][key]:,.0f}" for run in ("new", "resumed") for key in ("seconds", "peak_mb")]
        for size in result["sizes"]
    ]
    yield table(["records", "file, MB", "new run, s", "peak MB", "resumed, s", "peak MB"], rows)


def vllm_section(result: Entry) -> Iterator[str]:
    yield (
        f"## Serving with vLLM\n\n`python -m benchmarks.vllm_serving`: {result['model']} in bf16 on {result['vllm']}, "
        f"{result['requests']} requests at once, each with one image of {result['side']} pixels a side and "
        f"{result['new_tokens']} new tokens; one run of each. Merging, at window {result['window']}, changes the "
        f"maths. {machine_line(result['machine'])}."
    )
    rows = [
        [name, str(run["prompt_tokens"]), f"{run['requests_per_second']:.2f}", f"{run['peak_kv_cache_mb']:.0f}"]
        for name, run in ((name, result[name]) for name in ("unmerged", "merged"))
    ]
    yield table(["", "prompt tokens", "requests a second", "peak KV cache, MB"], rows)


def parity_section(parity: Entry) -> Iterator[str]:
    yield (
        "## Parity in training\n\n`python -m benchmarks.parity`: the tiny model with every method on, in one run. "
        f"{machine_line(parity['machine'])}.\n\n![Loss curves of both back ends](parity.png)"
    )
    rows = []
    for precision, runs in parity["runs"].items():
        gap = max(abs(a - b) for a, b in zip(*[run["losses"] for run in runs.values()], strict=True))
        for name, run in runs.items():
            final = f"{statistics.mean(run['losses'][-20:]):.3f}"
            rows.append(
                [precision, name, final, f"{gap:.1e}", duration(run["step_seconds"]), megabytes(run["peak_bytes"])]
            )
    yield table(["precision", "back end", "loss, last 20 steps", "largest gap", "step", "peak MB"], rows)


SECTIONS = {"host_cost": host_cost_section, "data_scale": data_section, "vllm": vllm_section, "parity": parity_section}
