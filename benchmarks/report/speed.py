"""One machine's section of docs/results.md."""

from collections.abc import Iterator
from itertools import product

from benchmarks.measured import Case, Results
from benchmarks.report.text import duration, machine_line, megabytes, table, with_range
from benchmarks.timing import OURS

# test: its title, and what its parameters are
RACES = {
    "test_lora_step": ("SmolVLM-256M, forward and backward with LoRA on all linear layers", "dtype"),
    "test_qwen_tower": ("Qwen2.5-VL's tower", "dtype"),
    "test_compiled_tower": ("DINOv2-small, both sides compiled", "dtype"),
    "test_tiny_model": ("A two-layer model of width 64, both sides eager or both compiled", "dtype, mode"),
    "test_default_patch": ("A default patch, on samples of one image, 256 words or both", "dtype, model, batch, work"),
    "test_smolvlm_prefill": ("SmolVLM-256M's prefill, experts on", "dtype, views"),
    "test_clip_tower": ("CLIP-L/336's tower", "dtype, views"),
    "test_decode": ("SmolVLM-256M, one token after a long context, experts on", "dtype, cached tokens"),
    "test_training_step": ("The reference model, forward and backward", "dtype"),
    "test_attention": ("ViT attention", "dtype, tower, views, direction"),
    "test_routed_qkv": ("Routed QKV with RoPE", "dtype, LLM, tokens, mask, direction"),
    "test_merge": ("Merge", "dtype, tower, views, window, direction"),
    "test_decoder_attention": ("The language model's attention", "dtype, LLM, new tokens, all tokens, direction"),
    "test_tower_op": ("Norms, activations and injection, on 5 views", "dtype, tower, op, direction"),
    "test_split_image": ("Image splitting", "height, width"),
    "test_attention_module": ("PrefixAttention against nn.MultiheadAttention", "dtype"),
    "test_merger_module": ("VisualMerger with a projector", "dtype"),
    "test_routed_module": ("RoutedQKV against gather/scatter", "dtype"),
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


def _rate(case: Case, provider: str = OURS, figure: str = "seconds") -> str:
    for work, unit in (("flops", "FLOP/s"), ("bytes", "B/s")):
        if work in case.runs[0] and (provider, work) != ("copy", "flops"):
            rate = case.runs[0][work] / case.median(provider, figure)
            return f"{rate / 1e12:,.0f} T{unit}" if rate >= 1e13 else f"{rate / 1e9:,.0f} G{unit}"
    return ""


def _race_table(cases: list[Case], parameters: str, figure: str = "seconds") -> str:
    others = [name for name in dict.fromkeys(name for case in cases for name in case.providers(figure)) if name != OURS]
    header, rows = [parameters, OURS, "rate", *others, "peak MB, ours / the first peer's"], []
    for case in cases:
        ratios = [with_range(case.speedups([other], figure)) for other in others]
        peaks = [megabytes(case.runs[0]["peak_bytes"].get(name)) for name in (OURS, case.peers()[0])]
        rate, peaks = _rate(case, OURS, figure), peaks * (figure == "seconds")
        rows.append(
            [case.parameters, duration(case.median(OURS, figure)), rate, *ratios, " / ".join(filter(None, peaks))]
        )
    header, *rows = zip(*[column for column in zip(header, *rows, strict=True) if any(column[1:])], strict=True)
    return table(header, rows)


def _generation(case: Case) -> Iterator[str]:
    facts = case.runs[0]
    yield (
        f"### SmolVLM-256M's answer, {case.parameters}\n\nReal weights, one view, {facts['prompt_tokens']} prompt "
        f"tokens and {facts['new_tokens']} greedy tokens. Memory is the whole process's."
    )
    yield from (f"{name} was left out: {reason}." for name, reason in facts["absent"].items())
    rows = [
        [
            f"{name} {facts['versions'].get(name, '')}".strip(),
            with_range([1000 * seconds for seconds in case.values(name)], ",.0f", ""),
            with_range([1 / seconds for seconds in case.values(name, "seconds_per_token")], ".1f", ""),
            megabytes(case.median(name, "peak_bytes")),
            str(min(run["tokens_as_stock"][name] for run in case.runs)),
            facts["arithmetic"][name],
        ]
        for name in case.providers()
    ]
    yield table(["engine", "first token, ms", "tokens a second", "peak MB", "tokens as stock's", "arithmetic"], rows)
    steps = {"first token": "seconds", "decode": "seconds_per_token"}
    rows = [
        [f"{ours}: {step}", *(with_range(case.speedups([peer], figure, ours)) for peer in case.peers())]
        for (step, figure), ours in product(steps.items(), (OURS, f"{OURS}, experts"))
    ]
    yield table(["speed against", *case.peers()], rows)


def _cost_table(case: Case) -> str:
    facts, first = case.runs[0], case.providers()[0]
    sizes = [key for key in ("batch", "views", "answer_tokens") if key in facts]
    size = ", ".join(f"{key.replace('_', ' ')}: {facts[key]}" for key in sizes)
    rows = [
        [
            name,
            duration(case.median(name)),
            with_range(case.speedups([first], ours=name)) if name != first else "",
            megabytes(case.median(name, "peak_bytes")),
        ]
        for name in case.providers()
    ]
    header = ["", "time", "speed against the first row", "peak MB"]
    return f"The reference model; {size}. Pooling changes the maths.\n\n{table(header, rows)}"


def _growth_rows(results: Results) -> Iterator[list[str]]:
    def row(work: str, small: tuple[Case, str], large: tuple[Case, str]) -> list[str]:
        cells = []
        for figure in ("seconds", "peak_bytes"):
            pairs = zip(small[0].values(small[1], figure), large[0].values(large[1], figure), strict=False)
            cells.append(with_range([after / before for before, after in pairs]))
        return [work, *cells]

    by_name = {case.name: case for case in results.cases}
    for (work, (pattern, *sizes)), dtype in product(TENFOLD.items(), ("fp32", "bf16")):
        small, large = (by_name.get(pattern.format(dtype, size)) for size in sizes)
        if small and large:
            yield row(f"{work}, {dtype}", (small, OURS), (large, OURS))
    for case in results.of("test_ten_times_the_views"):
        yield row(f"reference model, {case.parameters}, 1 to 10 views", (case, "1 view"), (case, "10 views"))


def section(results: Results) -> Iterator[str]:
    machine = results.machine
    yield f"## Speed on {machine['hardware']}\n\n{machine_line(machine)}. Plain fp32 products: {machine['products']}."
    for case in results.of("test_limits"):
        figure = "cold_graph_seconds" if machine["device"] == "cuda" else "seconds"
        rates = "; ".join(f"{name}, {_rate(case, name, figure)}" for name in case.providers())
        yield f"torch's own rates here in {case.parameters}: {rates}."
    if results.failed:
        yield "These cases failed, and have no figures: " + ", ".join(f"`{name}`" for name in results.failed) + "."
    for case in results.of("test_generate"):
        yield from _generation(case)
    for test, (title, parameters) in RACES.items():
        if cases := results.of(test):
            yield f"### {title}\n\n" + _race_table(cases, parameters)
        if graphed := [case for case in cases if OURS in case.providers("cold_graph_seconds")]:
            yield "As CUDA graphs with a cold cache:\n\n" + _race_table(graphed, parameters, "cold_graph_seconds")
        for case in (case for case in cases if case.providers("saved_bytes")):
            kept = [f"{name}, {megabytes(case.median(name, 'saved_bytes'))}" for name in case.providers("saved_bytes")]
            yield f"MB of activations that the {case.parameters} step keeps: {'; '.join(kept)}."
    if rows := list(_growth_rows(results)):
        yield "### Ten times the input\n\n" + table(["work", "time", "peak memory"], rows)
    for test, title in COST_TABLES.items():
        if cases := results.of(test):
            yield from (f"### {title}", *map(_cost_table, cases))
