"""Judges values and times. Tests without a GPU put a stand-in in its place."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mmkernels.runtime import gpu

Run = Callable[[], object]
_ROUNDS = 7


class Referee:
    def agrees(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
        """Whether the largest and the RMS difference of each pair are within a few roundings. A NaN never is."""
        for ours, theirs in zip(actual, expected, strict=True):
            share = 2**-13 if gpu.arithmetic(theirs.dtype) == "ieee" else 2**-5
            error, theirs = ours.float() - theirs.float(), theirs.float()
            if error.numel() and not (
                error.abs().max().item() <= share * theirs.abs().max().item()
                and error.norm().item() <= share / 2 * theirs.norm().item()
            ):
                return False
        return True

    def device_seconds(self, run: Run) -> float:
        """The GPU's time alone: `run` is replayed as a graph, with a cold L2 cache."""
        from triton.testing import do_bench

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return do_bench(graph.replay, warmup=5, rep=30, return_mode="median") / 1000

    def wall_seconds(self, runs: Sequence[Run], calls: int) -> list[float]:
        """What a call takes among many, which is the slower of the host and the GPU. The `runs` take turns."""
        times: list[list[float]] = [[] for _ in runs]
        for _ in range(_ROUNDS):
            for run, own in zip(runs, times, strict=True):
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(calls):
                    run()
                torch.cuda.synchronize()
                own.append((time.perf_counter() - start) / calls)
        return [statistics.median(own) for own in times]
