"""The benchmarks' own sums: what gets published, how memory is counted, and which answers pass."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks import measured, targets, timing
from benchmarks.engines.request import tokens_as_stock
from benchmarks.report.__main__ import main as write_report
from benchmarks.turns import Turns
from tests.support.subsuite import ROOT

MACHINE = {
    "id": "machine",
    "hardware": "a CPU",
    "device": "cpu",
    "emulates_bf16": False,
    "products": "torch's GEMM",
    "versions": {},
    "commit": "abc",
}


def passed(name, seconds, **facts):
    return {"id": f"file.py::{name}", "outcome": "passed", "seconds": seconds, "peak_bytes": {}, "absent": {}, **facts}


def results_of(folder, *processes):
    journals = [folder / f"{number}.journal" for number in range(len(processes))]
    for path, entries in zip(journals, processes, strict=True):
        path.write_text("".join(json.dumps(entry) + "\n" for entry in (MACHINE, *entries)))
    measured.write(journals, folder / "cpu.jsonl")
    return measured.read(folder / "cpu.jsonl")


def pages_from(folder):
    (folder / "docs").mkdir()
    shutil.copy(ROOT / "README.md", folder)
    write_report(folder, folder)
    return [(folder / name).read_text("utf-8") for name in ("README.md", "docs/results.md")]


def test_only_what_three_processes_passed_is_published(tmp_path):
    whole, cut, broken = (passed(name, {"mmkernels": 1, "stock": 2}) for name in ("whole", "cut", "broken"))
    last = [whole, {"id": cut["id"], "outcome": "cut off"}, {"id": broken["id"], "outcome": "failed", "error": "/home"}]
    results = results_of(tmp_path, [whole, cut, broken], [whole, cut, broken], last)
    assert [case.name for case in results.cases] == ["whole"]
    assert results.failed == ["broken"]
    assert "/home" not in (tmp_path / "cpu.jsonl").read_text()


def test_a_headline_spans_its_real_cases_against_the_faster_eager_form(tmp_path):
    def merge(case, ours):
        peers = {"eager, with transposes": 60, "eager, channels last": 12, "torch.compile": 3}
        return passed(f"test_merge[fp32-{case}, 2, forward]", {"mmkernels": ours, **peers})

    results_of(tmp_path, *[[merge("CLIP, 1", ours), merge("CLIP, 13", 2), merge("tiny, 1", 99)] for ours in (3, 6, 4)])
    readme, page = pages_from(tmp_path)
    assert "| Merge, forward, fp32 | 3.00x to 6.00x | 0.75x to 1.50x | torch.compile |" in readme
    assert "| 15.00x (10.00 to 20.00) | 3.00x (2.00 to 4.00) | 0.75x (0.50 to 1.00) |" in page
    assert "0.03x (0.03 to 0.03)" in page
    assert (tmp_path / "docs/cpu.png").exists()


def test_the_fastest_engine_is_chosen_for_each_step(tmp_path):
    first = {"mmkernels": 1, "mmkernels, experts": 2, "stock": 8, "OpenVINO": 3, "llama.cpp": 5}
    later = {"mmkernels": 0.02, "mmkernels, experts": 0.02, "stock": 0.1, "OpenVINO": 0.03, "llama.cpp": 0.01}
    facts = {"prompt_tokens": 86, "new_tokens": 64, "versions": {}, "arithmetic": dict.fromkeys(first, "fp32")}
    entry = passed("test_generate[fp32]", first, seconds_per_token=later, tokens_as_stock=first, **facts)
    results = results_of(tmp_path, *[[entry]] * 3)
    readme, page = pages_from(tmp_path)
    assert "first token has 1.50x to 3.00x the speed of OpenVINO, and decoding 0.50x that of llama.cpp" in readme
    assert "| llama.cpp | 5,000 (5,000 to 5,000) | 100.0 (100.0 to 100.0) |" in page
    assert "| decode | stock; OpenVINO; llama.cpp | 1.05x | 0.50x | 0 of 1 |" in targets.summary(results)


def test_equal_providers_with_a_cache_have_equal_peaks():
    def provider():
        cache = [torch.zeros(2**16, device=timing.DEVICE) for _ in range(8)]

        def step():
            for layer in range(len(cache)):
                cache[layer] = cache[layer].clone()

        return step

    assert timing.peak_bytes({"a": provider(), "b": provider()}, keeps_state=True) == {"a": 2**18, "b": 2**18}


def test_an_answer_may_part_from_stocks_only_at_a_near_tie():
    logits = np.array([[5, 0, 0], [0, 5, 4.99], [5, 0, 0]])
    assert tokens_as_stock("peer", [0, 1, 0], logits, 0.05) == 3
    assert tokens_as_stock("peer", [0, 2, 1], logits, 0.05) == 1
    with pytest.raises(AssertionError, match=r"peer's token 1 has a logit 5\.00 below"):
        tokens_as_stock("peer", [0, 0, 0], logits, 0.05)
    with pytest.raises(AssertionError, match="gave 2 tokens, not 3"):
        tokens_as_stock("peer", [0, 1], logits, 0.05)


def test_nobody_prepares_or_times_during_anothers_turn(tmp_path):
    busy, overlaps, ready = set(), [], threading.Barrier(3)

    def work(name):
        alone = Turns(tmp_path).alone
        ready.wait()
        for _ in range(5):
            busy.add(name)
            time.sleep(0.002 * name)
            busy.remove(name)
            with alone(), alone():
                busy.add(name)
                time.sleep(0.003)
                overlaps.append(busy - {name})
                busy.remove(name)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert overlaps == [set()] * 15
