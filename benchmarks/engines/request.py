"""The request that every engine answers. This imports no engine, so that none is charged another's memory."""

import os
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW_TOKENS = 64
CONVERTED = Path(os.environ.get("MMKERNELS_BENCH_CACHE", Path.home() / ".cache/mmkernels-benchmarks"))
REQUEST_FILE = CONVERTED / "request.npz"


class Request(NamedTuple):
    photo: np.ndarray  # [512, 512, 3] bytes: exactly one view
    pixels: np.ndarray  # [1, 3, 512, 512], normalised
    ids: np.ndarray  # [prompt tokens]
    image_places: np.ndarray  # where in `ids` the view's tokens go

    @classmethod
    def load(cls) -> "Request":
        with np.load(REQUEST_FILE) as saved:
            return cls(*(saved[name] for name in cls._fields))


class Answer(NamedTuple):
    tokens: list[int]
    moments: list[float]  # seconds from the start to each token

    @property
    def first_token_seconds(self) -> float:
        return self.moments[0]

    @property
    def seconds_per_token(self) -> float:
        return (self.moments[-1] - self.moments[0]) / (len(self.moments) - 1)


def timed(stream: Iterable[int], count: int) -> Answer:
    """The first tokens of a generator that has not started yet."""
    start, answer = time.perf_counter(), Answer([], [])
    for token in islice(stream, count):
        answer.tokens.append(token)
        answer.moments.append(time.perf_counter() - start)
    return answer


def tokens_as_stock(engine: str, tokens: list[int], stock_logits: np.ndarray, near_tie: float) -> int:
    """How many tokens an answer shares with stock's. It may part from it only for a token that stock nearly chose."""
    assert len(tokens) == len(stock_logits), f"{engine} gave {len(tokens)} tokens, not {len(stock_logits)}"
    for place, (token, logits) in enumerate(zip(tokens, stock_logits, strict=True)):
        if token != logits.argmax():
            gap = logits.max() - logits[token]
            assert gap <= near_tie, f"{engine}'s token {place} has a logit {gap:.2f} below that of stock's choice"
            return place
    return len(tokens)


def converted(engine: str, precision: str) -> Path:
    """The folder of an engine's own form of the weights. It exists only once it is complete."""
    return CONVERTED / f"{engine}-{precision}"
