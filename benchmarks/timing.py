"""Times mmkernels against its peers in one interleaved run, so that drift in the machine reaches all alike."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.machine import DEVICE
from mmkernels.runtime.memory import with_peak_memory

OURS = "mmkernels"
SECONDS_PER_CASE = 1.0 if DEVICE == "cpu" else 0.3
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
    graph, flush, times = torch.cuda.CUDAGraph(), torch.empty(2**28, dtype=torch.uint8, device="cuda"), []
    with torch.cuda.graph(graph):
        function()
    for _ in range(20):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.zero_()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times)


def race(
    benchmark: Any,
    providers: Providers,
    tolerance: float | None,
    *,
    graphs: bool = False,
    memory: bool = True,
    keeps_state: bool = False,
    **facts: Any,
) -> None:
    """The first provider is timed by pytest-benchmark, and each of the others between its rounds.

    All must give the second one's values within `tolerance`, unless that is None: they compute different things, or
    the caller has checked them. A peer after the second that can't run here is left out and noted.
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

    first, *others = ready
    if keeps_state:  # the CPU's count misses the freeing of memory that it did not see allocated
        for function in ready.values():
            with_peak_memory(function, DEVICE)
    peaks = {name: with_peak_memory(function, DEVICE)[1] for name, function in ready.items()} if memory else {}
    one_round = sum(seconds(function) for function in ready.values())
    times: dict[str, list[float]] = {name: [] for name in others}

    shuffler = random.Random(0)

    def time_others() -> None:
        for name in shuffler.sample(others, len(others)):  # each meets the caches as another has left them
            times[name].append(seconds(ready[name]))

    benchmark.pedantic(
        ready[first],
        setup=time_others,
        rounds=min(max(round(SECONDS_PER_CASE / one_round), 5 if one_round < 10 else 3), 200),
    )
    medians = {first: benchmark.stats.stats.median} | {name: statistics.median(times[name]) for name in others}
    benchmark.extra_info.update(facts, seconds=medians, peak_bytes=peaks, absent=absent)
    if graphs and DEVICE == "cuda":
        benchmark.extra_info["cold_graph_seconds"] = {name: cold_graph_seconds(providers[name]) for name in ready}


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
