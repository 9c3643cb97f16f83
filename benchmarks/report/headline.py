"""The README's figures."""

import statistics
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from benchmarks.measured import Results
from benchmarks.report.text import span, table, with_range
from benchmarks.timing import OURS

_STOCK = ("stock", "stock, fp32")
_WITH_AND_WITHOUT_EXPERTS = (OURS, f"{OURS}, experts")


class Work(NamedTuple):
    label: str
    pattern: str  # for the names of its cases, with a place for the dtype
    today: tuple[str, ...]  # what users run; the fastest counts
    figure: str = "seconds"
    ours: tuple[str, ...] = (OURS,)


FIRST_TOKEN = Work("SmolVLM-256M, first token", r"generate\[{}", _STOCK, ours=_WITH_AND_WITHOUT_EXPERTS)
DECODE = Work("SmolVLM-256M, decode", r"generate\[{}", _STOCK, "seconds_per_token", _WITH_AND_WITHOUT_EXPERTS)
CLIP_TOWER = Work("CLIP-L/336's tower, 1 to 13 views", r"clip_tower\[{}", _STOCK)
DEFAULTS = [
    Work(f"A default patch, {label}", rf"default_patch\[{{}}.*{work}\]", _STOCK)
    for label, work in (("inference", "inference"), ("training", "training"), ("short answers", "tokens"))
]
WORKS = (
    FIRST_TOKEN,
    DECODE,
    *DEFAULTS,
    CLIP_TOWER,
    CLIP_TOWER._replace(label="The same with `cuda_graphs=True`", ours=(f"{OURS}, graphs",)),
    Work("Training step with experts", r"training_step\[{}", _STOCK),
    Work("SmolVLM-256M, LoRA step", r"lora_step\[{}", _STOCK),
    Work("Qwen2.5-VL's tower", r"qwen_tower\[{}", _STOCK),
    Work("DINOv2-small, both compiled", r"compiled_tower\[{}", _STOCK),
    Work("ViT attention, forward", r"test_attention\[{}-(?!tiny).*, forward\]", ("SDPA",)),
    Work("Routed QKV, prefill", r"routed_qkv\[{}-(?!tiny).*(contiguous|scattered), forward\]", ("gather/scatter",)),
    Work("Merge, forward", r"test_merge\[{}-(?!tiny).*, forward\]", ("eager, with transposes", "eager, channels last")),
)


class Standing(NamedTuple):
    """How the cases of one kind of work fared against a set of peers."""

    ratios: list[list[float]]  # by case, then by process
    peers: list[str]  # those that were the fastest in some case

    @property
    def medians(self) -> list[float]:
        return [statistics.median(ratios) for ratios in self.ratios]

    def __str__(self) -> str:
        return with_range(self.ratios[0]) if len(self.ratios) == 1 else span(self.medians)


class Row(NamedTuple):
    label: str
    against_today: Standing
    against_fastest: Standing  # empty where only what users run today was measured


def _standing(runs: Sequence[Results], work: Work, dtype: str, against_all: bool) -> Standing:
    ratios, fastest = [], []
    for case in [case for results in runs for case in results.matching(work.pattern.format(dtype))]:
        if against_all and set(case.peers()) <= set(work.today):
            continue
        peers = case.peers() if against_all else work.today
        ratios += filter(None, [case.speedups(peers, work.figure, ours) for ours in work.ours])
        fastest.append(case.fastest(peers, work.figure))
    return Standing(ratios, list(dict.fromkeys(fastest)))


def rows(results: Results) -> list[Row]:
    found = []
    for work, dtype in product(WORKS, ("fp32", "bf16")):
        today, fastest = (_standing([results], work, dtype, against_all) for against_all in (False, True))
        if today.ratios:
            found.append(Row(f"{work.label}, {dtype}", today, fastest))
    return found


def summary(runs: Sequence[Results]) -> str:
    """The first two results, over every machine that has them."""
    first, decode = (_standing(runs, work, "fp32", against_all=False) for work in (FIRST_TOKEN, DECODE))
    text = "**The same model, faster.** `mmkernels.patch(model)` keeps the results."
    if not first.ratios:
        return f"{text}\n\n**Against the fastest peer.** `make peers bench` races it against OpenVINO and llama.cpp."
    text += (
        f" On a CPU in fp32, SmolVLM-256M's first token comes {first} as fast as in stock transformers, and it decodes "
        f"{decode} as fast."
    )
    first, decode = (_standing(runs, work, r"\w+", against_all=True) for work in (FIRST_TOKEN, DECODE))
    if first.ratios:
        text += (
            "\n\n**Against the fastest peer.** Through plain `generate()`, at equal precision, the "
            f"first token has {first} the speed of {' or '.join(first.peers)}, and decoding {decode} that of "
            f"{' or '.join(decode.peers)}."
        )
    return text


def speed_table(results: Results) -> str:
    cells = [[label, str(today), str(fastest), "; ".join(fastest.peers)] for label, today, fastest in rows(results)]
    header = [f"On {results.machine['hardware']}", "against stock", "against the fastest peer", "which is"]
    text = table(header, cells)
    if results.machine["emulates_bf16"]:
        text += "\n\nThis CPU has no bf16 instructions, so whole models in bf16 are held against stock in fp32."
    return text
