"""Times several forms of one model, taking turns, and then measures their memory."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mmkernels.runtime.memory import with_peak_memory
from mmkernels.runtime.private_torch import tree_leaves

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Figures = dict[str, float]


class _Enough(Exception):
    pass


class TokenClock:
    """A streamer for generate(), which gives it the prompt and then each step's tokens on the host."""

    def __init__(self, limit: int | None = None) -> None:
        self.start, self.limit = time.perf_counter(), limit
        self._times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self._times.append(time.perf_counter())
        if len(self.steps) == self.limit:
            raise _Enough  # counted on the host, so that the work done depends on no value on the device

    def end(self) -> None:
        pass

    @property
    def steps(self) -> list[float]:
        return self._times[1:]

    @property
    def first_token(self) -> float:
        return self.steps[0] - self.start


@dataclass
class Provider:
    """One row of the comparison."""

    name: str
    model: "PreTrainedModel"
    inputs: dict[str, Any]
    training_inputs: dict[str, Any]
    new_tokens: int
    samples: dict[str, list[float]] = field(default_factory=dict)  # by figure, one for each round
    peak_bytes: dict[str, int] = field(default_factory=dict)  # by job
    graph_bytes: int = 0

    def output(self) -> Tensor:
        """The last position's logits, or a model's first output if it generates nothing."""
        self.model.eval()
        with torch.no_grad():
            outputs = self.model(**self.inputs, **self._decoder_start())
        return (outputs.logits[:, -1] if self.model.can_generate() else _main(outputs)).float().cpu()

    def inference(self) -> Figures:
        self.model.eval()
        self._wait()
        clock = TokenClock(self.new_tokens)
        with torch.no_grad(), suppress(_Enough):
            if not self.model.can_generate():
                self.model(**self.inputs)
                self._wait()
                return {"forward_seconds": time.perf_counter() - clock.start}
            lengths = {"min_new_tokens": self.new_tokens, "max_new_tokens": self.new_tokens}
            self.model.generate(**self.inputs, **lengths, do_sample=False, num_beams=1, streamer=clock)
        figures = {"first_token_seconds": clock.first_token}
        if later := (len(clock.steps) - 1) * len(self.inputs["input_ids"]):
            figures["tokens_per_second"] = later / (clock.steps[-1] - clock.steps[0])
        return figures

    def training(self) -> Figures:
        """Forward and backward for every weight. An optimiser would cost every row the same."""
        self.model.train()
        self._wait()
        start = time.perf_counter()
        try:
            outputs = self.model(**self.training_inputs)
            loss = outputs.loss if self.model.can_generate() else _main(outputs).float().square().mean()
            del outputs
            loss.backward()
            self._wait()
            return {"training_step_seconds": time.perf_counter() - start}
        finally:
            self.model.zero_grad()

    def _decoder_start(self) -> dict[str, Tensor]:
        if not (self.model.config.is_encoder_decoder and "input_ids" in self.inputs):
            return {}
        return {"decoder_input_ids": self.inputs["input_ids"][:, :1]}

    def _wait(self) -> None:
        if self.model.device.type != "cpu":
            torch.accelerator.synchronize(self.model.device)


def _main(outputs: Any) -> Tensor:
    return next(leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.is_floating_point())


@contextmanager
def _quick_collections() -> Iterator[None]:
    """Garbage is collected before each run, which takes a while if the collector walks all of transformers."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@_quick_collections()
def time_in_turns(providers: Sequence[Provider], job: str, rounds: int, progress: Callable[[str], None]) -> None:
    """`job` is "inference" or "training". Every provider gets the same treatment, and is warm for all that counts."""
    device = providers[0].model.device
    runs: dict[str, Callable[[], Figures]] = {provider.name: getattr(provider, job) for provider in providers}
    progress(f"{job}: warming up")
    for provider in providers:
        before = _graph_bytes(device)
        for _ in range(1 if device.type == "cpu" else 3):  # kernels are built, and graphs captured, in the first few
            runs[provider.name]()
        provider.graph_bytes += _graph_bytes(device) - before
    for number in range(rounds):
        progress(f"{job}: round {number + 1} of {rounds}")
        first = number % len(providers)  # nobody always follows the same neighbour
        for provider in (*providers[first:], *providers[:first]):
            gc.collect()
            for figure, value in runs[provider.name]().items():
                provider.samples.setdefault(figure, []).append(value)


def measure(providers: Sequence[Provider], job: str, rounds: int, progress: Callable[[str], None]) -> None:
    """As `time_in_turns`, and then each provider's peak memory."""
    time_in_turns(providers, job, rounds, progress)
    progress(f"{job}: memory")
    _measure_memory(providers, job)


@_quick_collections()
def _measure_memory(providers: Sequence[Provider], job: str) -> None:
    for provider in providers:
        gc.collect()
        weights = sum(tensor.nbytes for tensor in (*provider.model.parameters(), *provider.model.buffers()))
        peak = with_peak_memory(getattr(provider, job), provider.model.device)[1]
        provider.peak_bytes[job] = weights + provider.graph_bytes + peak


def _graph_bytes(device: torch.device) -> int:
    """What CUDA graphs hold, which torch's peak leaves out."""
    segments = torch.cuda.memory_snapshot() if device.type == "cuda" else []
    return sum(segment["total_size"] for segment in segments if tuple(segment["segment_pool_id"]) != (0, 0))


def spread(samples: Sequence[float]) -> dict[str, Any]:
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples), "samples": list(samples)}
