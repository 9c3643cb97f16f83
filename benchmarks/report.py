"""Turns benchmarks/results/ into the docs' tables and charts: `python -m benchmarks.report`."""

import json
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import charts, journal
from benchmarks.machine import RESULTS
from benchmarks.targets import TARGETS
from benchmarks.timing import OURS

ROOT = Path(__file__).parents[1]
Entry = dict[str, Any]
SECTIONS = {
    "test_merge": ("Merge", "tower, views, window, direction"),
    "test_attention": ("Attention", "tower, views, direction"),
    "test_decoder_attention": ("The language model's attention", "LLM, new tokens, all tokens, direction"),
    "test_routed_qkv": ("Routed QKV with RoPE", "LLM, tokens, mask, direction"),
    "test_tower_op": ("Norms, activations and injection, on 5 views", "tower, op, direction"),
    "test_split_image": ("Image splitting", "height, width"),
    "test_attention_module": ("PrefixAttention against nn.MultiheadAttention", "case"),
    "test_merger_module": ("VisualMerger with a projector", "case"),
    "test_routed_module": ("RoutedQKV against gather/scatter", "case"),
    "test_smolvlm_prefill": ("SmolVLM-256M prefill, same maths, experts on", "views"),
    "test_clip_tower": ("CLIP-L/336 tower", "views"),
    "test_decode": ("SmolVLM-256M decode, one token, experts on", "cached tokens"),
    "test_tiny_model": ("A two-layer model of width 64", "case"),
    "test_training_step": ("Reference model, forward and backward", "case"),
}
COST_TABLES = {
    "test_merger_windows": "MammothModa's merger: time to the first token",
    "test_prompt_cls": "PIP-MM's prompt CLS: time for a whole answer",
}
# A case, and its usual and its tenfold size.
TENFOLD = {
    "merge, 13 to 130 views": ("test_merge[{}-CLIP-L/336, {}, 2, forward]", 13, 130),
    "attention, 2 to 20 views": ("test_attention[{}-CLIP-L/336, {}, forward]", 2, 20),
    "routed QKV, 1,152 to 11,520 tokens": ("test_routed_qkv[{}-SmolLM2-135M, {}, contiguous, forward]", 1152, 11520),
}
# A label, a pattern for its cases, and the peers that users run today, of which the fastest counts.
HEADLINES = (
    ("SmolVLM-256M prefill", r"smolvlm_prefill\[{}-", ["stock"]),
    ("SmolVLM-256M decode", r"test_decode\[{}-", ["stock"]),
    ("Training step, reference model", r"training_step\[{}\]", ["stock"]),
    ("Attention forward", r"test_attention\[{}-(?!tiny).*, forward\]", ["SDPA"]),
    ("Routed QKV + RoPE, prefill", r"routed_qkv\[{}-(?!tiny).*(contiguous|scattered), forward\]", ["gather/scatter"]),
    ("Merge forward", r"test_merge\[{}-(?!tiny).*, forward\]", ["eager", "eager, channels last"]),
)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def duration(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def megabytes(size: float | None) -> str:
    return "" if size is None else f"{size / 1e6:,.0f}"


def speedup(entry: Entry, peers: Iterable[str], key: str = "seconds", ours: str = OURS) -> float | None:
    times = [entry[key][peer] for peer in peers if entry[key].get(peer)]
    return min(times) / entry[key][ours] if times and entry[key].get(ours) else None


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys([ratio(min(values)), ratio(max(values))])) if values else ""


def rate(entry: Entry, name: str = OURS) -> str:
    for key, unit in (("flops", "GFLOP/s"), ("bytes", "GB/s")):
        if key in entry and (name, key) != ("copy", "flops"):
            return f"{entry[key] / entry['seconds'][name] / 1e9:,.0f} {unit}"
    return ""


def machine_line(machine: Entry) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['hardware']}; {versions}; commit {machine['commit']}"


def case_of(entry: Entry) -> str:
    return entry["id"].partition("[")[2].removesuffix("]").replace("fp32-", "fp32, ").replace("bf16-", "bf16, ")


def named(entries: list[Entry], test: str) -> list[Entry]:
    return [entry for entry in entries if re.search(rf"::{test}(\[|$)", entry["id"])]


def race_table(entries: list[Entry], describe: str, key: str = "seconds") -> str:
    peers = [name for name in dict.fromkeys(name for entry in entries for name in entry[key]) if name != OURS]
    rows = []
    for entry in entries:
        peaks = [megabytes(entry["peak_bytes"].get(name)) for name in (OURS, peers[0])]
        ratios = [ratio(speedup(entry, [peer], key)) for peer in peers]
        rows.append([case_of(entry), duration(entry[key][OURS]), rate(entry), *ratios, " / ".join(filter(None, peaks))])
    return table([describe, OURS, "rate", *peers, f"peak MB, ours / {peers[0]}"], rows)


def target_rows(entries: list[Entry], device: str) -> Iterator[list[str]]:
    for target in TARGETS[device]:
        found = [
            speedup(entry, target.peers, target.measure, target.ours)
            for entry in entries
            if re.search(target.pattern, entry["id"])
        ]
        if values := sorted(value for value in found if value):
            met = f"{sum(value >= target.ratio for value in values)} of {len(values)}"
            yield [target.work, "; ".join(target.peers), ratio(target.ratio), span(values), met]


def growth_rows(entries: list[Entry]) -> Iterator[list[str]]:
    def row(work: str, small: tuple[Entry, str], large: tuple[Entry, str]) -> list[str]:
        return [work, *(ratio(large[0][key][large[1]] / small[0][key][small[1]]) for key in ("seconds", "peak_bytes"))]

    by_case = {entry["id"].partition("::")[2]: entry for entry in entries}
    for (work, (pattern, *sizes)), dtype in product(TENFOLD.items(), ("fp32", "bf16")):
        pair = [by_case.get(pattern.format(dtype, size)) for size in sizes]
        if pair[0] and pair[1]:
            yield row(f"{work}, {dtype}", (pair[0], OURS), (pair[1], OURS))
    for entry in named(entries, "test_ten_times_the_views"):
        yield row(f"reference model, {case_of(entry)}, 1 to 10 views", (entry, "1 view"), (entry, "10 views"))


def speed_section(machine: Entry, entries: list[Entry]) -> Iterator[str]:
    yield f"## Speed on {machine['hardware']}\n\n{machine_line(machine)}."
    limits = [
        [case_of(entry), name, rate(entry, name)]
        for entry in named(entries, "test_limits")
        for name in entry["seconds"]
    ]
    yield "### The machine's limits\n\n" + table(["dtype", "torch's", "rate"], limits)
    header = ["work", "against the fastest of", "target", "measured", "cases that meet it"]
    yield "### Targets\n\n" + table(header, target_rows(entries, machine["device"]))
    for test, (title, describe) in SECTIONS.items():
        if found := named(entries, test):
            yield f"### {title}\n\n" + race_table(found, describe)
            if graphed := [entry for entry in found if "cold_graph_seconds" in entry]:
                yield "As CUDA graphs with a cold cache:\n\n" + race_table(graphed, describe, "cold_graph_seconds")
    for entry in named(entries, "test_smolvlm_prefill"):
        if alone := entry["seconds"].get(f"{OURS}, its choice of GEMM alone"):
            gains = ratio(entry["seconds"]["stock"] / alone), ratio(speedup(entry, ["stock"]))
            yield "In the prefill ({}), the choice of GEMM alone gives {} of the {}.".format(case_of(entry), *gains)
    for entry in named(entries, "test_training_step"):
        ours, stock, *_ = entry["saved_bytes"].values()
        yield f"The {case_of(entry)} step keeps {megabytes(ours)} MB of activations; stock, {megabytes(stock)}."
    yield "### Ten times the input\n\n" + table(["work", "time", "peak memory"], growth_rows(entries))
    for test, title in COST_TABLES.items():
        for entry in named(entries, test):
            first = next(iter(entry["seconds"].values()))
            rows = [
                [name, duration(time), ratio(first / time), megabytes(entry["peak_bytes"][name])]
                for name, time in entry["seconds"].items()
            ]
            size = ", ".join(
                f"{key.replace('_', ' ')}: {entry[key]}" for key in ("views", "answer_tokens") if key in entry
            )
            yield f"### {title}\n\nThe reference model; {size}. Pooling changes the maths.\n\n" + table(
                ["", "time", "speed", "peak MB"], rows
            )


def headline(entries: list[Entry]) -> list[tuple[str, str, list[float], list[float]]]:
    """Work, dtype, and for each of its cases our speed against today's code and against the fastest peer."""
    rows = []
    for (label, pattern, today), dtype in product(HEADLINES, ("fp32", "bf16")):
        if found := [entry for entry in entries if re.search(pattern.format(dtype), entry["id"])]:
            against_today = [speedup(entry, today) for entry in found]
            against_best = [
                speedup(entry, [name for name in entry["seconds"] if not name.startswith(OURS)]) for entry in found
            ]
            rows.append((label, dtype, against_today, against_best))
    return rows


def host_cost_section(result: Entry) -> Iterator[str]:
    yield (
        "## The host's time on the null GPU\n\n`python -m tests.null_gpu -m benchmarks.host_cost`: a default `patch`'s "
        "time over stock's, so **below 1x is better**. The kernels do nothing, so these are no GPU figures. A cell is "
        "the range of the medians of its cases: 1, 4 and 16 views, or a prefill and a decode step. Qwen's patch "
        "embedding is a linear layer on both sides. "
        f"{machine_line(result['machine'])}."
    )
    columns = list(product((False, True), (False, True)))
    cells: dict[str, dict[tuple[bool, bool], list[float]]] = {}
    for row in result["rows"]:
        cells.setdefault(row["model"], {}).setdefault((row["training"], row["autocast"]), []).append(row["ratio"])
    rows = [[model, *(span(found.get(column, ())) for column in columns)] for model, found in cells.items()]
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


def spread(values: Sequence[float], scale: float = 1, digits: int = 2) -> str:
    return f"{statistics.mean(values) * scale:.{digits}f} ± {statistics.stdev(values) * scale:.{digits}f}"


def evidence_section(evidence: Entry, root: Path) -> Iterator[str]:
    runs: dict[str, list[Entry]] = {}
    for result in evidence["runs"]:
        runs.setdefault(result["run"], []).append(result)
    accuracies = {name: [result["accuracy"] for result in results] for name, results in runs.items()}
    accuracies["window 2, run at 3"] = [result["accuracy_at_other_window"] for result in runs["window 2"]]
    charts.accuracies(accuracies, root / "docs/evidence.png")
    yield (
        f"## Do the methods work?\n\n`python -m benchmarks.evidence`: {evidence['steps']:,} steps "
        f"of {evidence['batch']} "
        f"grids, mean ± standard deviation over {len(runs['split'])} seeds. Chance is 10%. It took "
        f"{evidence['minutes']:.0f} minutes on {machine_line(evidence['machine'])}. [papers.md](papers.md#evidence) "
        "describes the task and reads the results.\n\n![Held-out accuracy of each run](evidence.png)"
    )
    yield table(
        ["run", "held-out accuracy, %"], [[name, spread(values, 100, 1)] for name, values in accuracies.items()]
    )
    labels = {
        "window 1": "no experts",
        "experts": "experts, LLM trained too",
        "experts, LLM frozen": "experts, LLM frozen",
    }
    rows = [
        [label, *(spread([result[f"text_loss_{when}"] for result in runs[name]]) for when in ("before", "after"))]
        for name, label in labels.items()
    ]
    yield table(["text-only loss, nats a byte", "before fine-tuning", "after"], rows)


def parity_section(parity: Entry, root: Path) -> Iterator[str]:
    charts.curves(parity["runs"], root / "docs/parity.png")
    yield (
        "## Parity in training\n\n`python -m benchmarks.parity`: the tiny model with every method on, from one seed. "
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


def main(root: Path = ROOT) -> None:
    sections = [
        "# Results\n\nWritten by `python -m benchmarks.report` from `benchmarks/results/`. A ratio is the "
        "peer's median time over mmkernels' in one interleaved run, so below 1x mmkernels loses. "
        "[benchmarks.md](benchmarks.md) has the method."
    ]
    headlines = []
    for path in sorted(RESULTS.glob("*.jsonl")):
        found = journal.read(path)
        machine, entries = found.pop("machine"), [entry for entry in found.values() if entry["outcome"] == "passed"]
        sections += speed_section(machine, entries)
        rows = headline(entries)
        charts.speedups(rows, machine["hardware"], root / f"docs/{path.stem}.png")
        cells = [[work, dtype, span(today), span(best)] for work, dtype, today, best in rows]
        header = [f"On {machine['hardware']}", "dtype", "against what users run", "against the fastest peer in the run"]
        headlines.append(f"{table(header, cells)}\n\n![Speed against stock and the fastest peer](docs/{path.stem}.png)")
    for name, section in (("host_cost", host_cost_section), ("data_scale", data_section), ("vllm", vllm_section)):
        if (path := RESULTS / f"{name}.json").exists():
            sections += section(json.loads(path.read_bytes()))
    sections += evidence_section(json.loads((RESULTS / "evidence.json").read_bytes()), root)
    sections += parity_section(json.loads((RESULTS / "parity.json").read_bytes()), root)
    (root / "docs/results.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    before, _, after = (root / "README.md").read_text(encoding="utf-8").split("<!-- headline -->")
    marked = "\n".join(("<!-- headline -->", "\n\n".join(headlines), "<!-- headline -->"))
    (root / "README.md").write_text(before + marked + after, encoding="utf-8")


if __name__ == "__main__":
    main()
