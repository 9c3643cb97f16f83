"""SmolVLM-256M's real weights answer one request: `generate()`, stock and patched, against other engines."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from importlib import metadata
from typing import Any

import numpy as np
import pytest
import torch

from benchmarks.cases import ON_GPU
from benchmarks.engines.request import NEW_TOKENS, REQUEST_FILE, Answer, Request, converted, tokens_as_stock
from benchmarks.engines.worker import Worker
from benchmarks.machine import EMULATES_BF16
from benchmarks.timing import OURS, take_turns

PEERS = {"OpenVINO": ("openvino", "openvino"), "llama.cpp": ("llama_cpp", "llama-cpp-python")}  # module, package
ROUNDS, WARM_UP_TOKENS = 2, 8
# Two logits that are closer than this may change places. In bf16, logits near 20 lie 0.125 apart.
NEAR_TIE = {"fp32": 0.05, "bf16": 0.5}


def start_workers(precision: str, peers: list[str]) -> dict[str, Worker]:
    threads = torch.get_num_threads()
    # Where torch emulates bf16, stock is many times faster in fp32, so that is the peer.
    stock, stock_precision = ("stock, fp32", "fp32") if EMULATES_BF16 and precision == "bf16" else ("stock", precision)
    return {
        OURS: Worker("transformers_engine", precision, threads, patched=True),
        f"{OURS}, experts": Worker("transformers_engine", precision, threads, patched=True, experts=True),
        stock: Worker("transformers_engine", stock_precision, threads),
        **{name: Worker(f"{PEERS[name][0]}_engine", precision, threads) for name in peers},
    }


@pytest.mark.skipif(ON_GPU, reason="the peers are built for the CPU; `mmkernels bench` times generate() on a GPU")
@pytest.mark.skipif(not REQUEST_FILE.exists(), reason="needs `python -m benchmarks.engines.prepare`")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_generate(benchmark: Any, precision: str) -> None:
    installed = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    versions = {
        name: installed[package]
        for name, (module, package) in PEERS.items()
        if package in installed and converted(module, precision).exists()
    }
    workers = start_workers(precision, list(versions))
    answers: dict[str, list[Answer]] = {name: [] for name in workers}

    def asker(name: str) -> Callable[[], None]:
        return lambda: answers[name].append(workers[name].answer(NEW_TOKENS))

    with ExitStack() as stack:
        for worker in workers.values():
            stack.callback(worker.close)
        arithmetic = {name: worker.arithmetic() for name, worker in workers.items()}
        for worker in workers.values():
            worker.answer(WARM_UP_TOKENS)
        if benchmark.disabled:
            return
        take_turns(benchmark, {name: asker(name) for name in workers}, ROUNDS)
        peaks = {name: worker.peak_bytes() for name, worker in workers.items()}

    def each_engine(figure: Callable[[Answer], float]) -> dict[str, float]:
        return {name: statistics.median(map(figure, found)) for name, found in answers.items()}

    stock_logits = np.load(REQUEST_FILE)["stock_logits"]
    benchmark.extra_info.update(
        tokens_as_stock={
            name: min(tokens_as_stock(name, answer.tokens, stock_logits, NEAR_TIE[precision]) for answer in found)
            for name, found in answers.items()
        },
        seconds=each_engine(lambda answer: answer.first_token_seconds),
        seconds_per_token=each_engine(lambda answer: answer.seconds_per_token),
        peak_bytes=peaks,
        arithmetic=arithmetic,
        versions=versions,
        absent={name: "not installed or not converted" for name in PEERS if name not in versions},
        rounds=ROUNDS,
        prompt_tokens=len(Request.load().ids),
        new_tokens=NEW_TOKENS,
    )
