"""Times mmkernels against its peers in one interleaved run, so that drift in the machine reaches all alike."""

import os
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks import turns
from benchmarks.machine import DEVICE, EMULATES_BF16
from mmkernels.runtime.memory import with_peak_memory

OURS = "mmkernels"
SECONDS_PER_CASE = 0.3
Providers = dict[str, Callable[[], Any]]


def finished(function: Callable[[], Any]) -> Callable[[], Any]:
    if DEVICE == "cpu":
        return function
    return lambda: (function(), torch.cuda.synchronize())[0]


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def check_values(name: str, actual: Any, expected: Any, tolerance: float) -> None:
    for index, (a, b) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        error = relative_error(a, b)
        assert error <= tolerance, f"{name}'s output {index} is off by {error:.2g} of its norm"


def cold_graph_seconds(function: Callable[[], Any]) -> float | None:
    """GPU time alone, with L2 flushed before each replay. None if the function reads back to the host."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph, flush = torch.cuda.CUDAGraph(), torch.zeros(2**26, device="cuda")
    with torch.cuda.graph(graph):
        function()
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(11)]
    for start, end in spans:
        flush.sum()  # reading leaves no lines for the function to write back
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans) / 1000


def take_turns(benchmark: Any, providers: Providers, rounds: int) -> dict[str, float]:
    """Each provider's median seconds. pytest-benchmark times the first, and the others run between its rounds."""
    (first, *others), shuffler = providers, random.Random(os.getpid())
    times: dict[str, list[float]] = {name: [] for name in others}

    def time_others() -> None:
        for name in shuffler.sample(others, len(others)):  # each meets the caches as another has left them
            times[name].append(seconds(providers[name]))

    benchmark.pedantic(providers[first], setup=time_others, rounds=rounds)
    return {first: benchmark.stats.stats.median} | {name: statistics.median(times[name]) for name in others}


def peak_bytes(providers: Providers, keeps_state: bool) -> dict[str, int]:
    if keeps_state:  # the CPU's count misses the freeing of memory that it did not see allocated
        for function in providers.values():
            with_peak_memory(function, DEVICE)
    return {name: with_peak_memory(function, DEVICE)[1] for name, function in providers.items()}


def _rounds_that_fit(providers: Providers) -> int:
    one_round = sum(seconds(function) for function in providers.values())
    return min(max(round(SECONDS_PER_CASE / one_round), 5 if one_round < 0.2 else 3), 200)


def race(
    benchmark: Any,
    providers: Providers,
    tolerance: float | None,
    *,
    cpu_rounds: int | None = None,
    gpu_rounds: int | None = None,
    graphs: bool = False,
    memory: bool = True,
    keeps_state: bool = False,
    **facts: Any,
) -> None:
    """Warms each provider up, checks its values, and records its time and memory beside `facts`.

    All must give the second one's values within `tolerance`, unless that is None: they compute different things, or
    the caller has checked them. A peer after the second that can't run here is left out and noted. `cpu_rounds` and
    `gpu_rounds` are for work that takes seconds; otherwise one more round finds how many fit. `--benchmark-disable`
    stops after the check, which is enough to fill the compiler's cache.
    """
    ready, results, absent = {}, {}, {}
    for index, (name, function) in enumerate(providers.items()):
        try:
            results[name], ready[name] = finished(function)(), finished(function)
        except (RuntimeError, ImportError) as error:
            if index < 2:
                raise
            absent[name] = str(error).splitlines()[0][:200]
    if tolerance is not None:
        for name, result in results.items():
            check_values(name, result, list(results.values())[1], tolerance)
    del results
    if benchmark.disabled:
        return

    peaks = peak_bytes(ready, keeps_state) if memory else {}
    with turns.alone():
        rounds = (cpu_rounds if DEVICE == "cpu" else gpu_rounds) or _rounds_that_fit(ready)
        medians = take_turns(benchmark, ready, rounds)
        benchmark.extra_info.update(facts, rounds=rounds, seconds=medians, peak_bytes=peaks, absent=absent)
        if graphs and DEVICE == "cuda":
            benchmark.extra_info["cold_graph_seconds"] = {name: cold_graph_seconds(providers[name]) for name in ready}


def skip_if_emulated(dtype: torch.dtype) -> None:
    if EMULATES_BF16 and dtype == torch.bfloat16:
        pytest.skip("without instructions for this type, torch's products are too slow to be a fair peer")


def tolerance_for(dtype: torch.dtype) -> float:
    return 1e-4 if dtype == torch.float32 else 3e-2


def with_backward(function: Callable[..., Any], inputs: list[torch.Tensor], direction: str) -> Callable[[], Any]:
    """`direction` is "forward", "backward" or "forward + backward"."""
    if direction == "forward":
        return torch.no_grad()(lambda: function(*inputs))
    leaves, kept = [tensor.detach().requires_grad_() for tensor in inputs], {}

    def run() -> Any:
        if direction != "backward" or not kept:
            kept["outputs"] = tree_leaves(function(*leaves))
        outputs = kept["outputs"] if direction == "backward" else kept.pop("outputs")
        return torch.autograd.grad(
            outputs, leaves, [out.detach() for out in outputs], retain_graph=direction == "backward"
        )

    return run
