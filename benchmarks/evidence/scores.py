"""Scores of the kept answers, with 95% intervals from resampling the pictures."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from benchmarks import machine

RESAMPLES = 4000


def results(name: str) -> list[dict[str, Any]]:
    """An experiment's result for each seed that has one."""
    folder = machine.RESULTS / "evidence"
    paths = [*folder.glob(f"{name}.json"), *sorted(folder.glob(f"{name}.*.json"))]
    if not paths:
        raise ValueError(f"{name} has no result in {folder}; run python -m benchmarks.evidence")
    return [json.loads(path.read_bytes()) for path in paths]


def words_found(wanted: str, answer: str) -> int:
    """How many of the wanted words the answer has, each whole and in any case."""
    given = re.findall("[a-z]+", answer.lower())
    return sum(word in given for word in wanted.split())


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def text(self, style: str = ".2f") -> str:
        return f"{self.value:{style}} ({self.low:{style}} to {self.high:{style}})"


def _estimate(numerators: np.ndarray, denominators: np.ndarray) -> Estimate:
    """The ratio of two sums over the same pictures."""
    count = len(numerators)
    picks = np.random.RandomState(0).randint(count, size=(RESAMPLES, count))  # its stream is the same in every numpy
    above, below = numerators[picks].sum(1), denominators[picks].sum(1)
    low, high = np.quantile(above[below > 0] / below[below > 0], (0.025, 0.975))
    return Estimate(numerators.sum() / denominators.sum(), low, high)


def mean(values: Sequence[float]) -> Estimate:
    return _estimate(np.array(values), np.ones(len(values)))


@dataclass(frozen=True)
class Score:
    """The share of the wanted words that a model gave, averaged over its seeds."""

    found: np.ndarray  # [seeds, pictures]
    wanted: np.ndarray  # [pictures]

    @classmethod
    def of(cls, name: str, task: str, parts: Sequence[str] = ("test",)) -> "Score":
        """On the pictures of all these `parts` of a result."""
        having = [result for result in results(name) if all(part in result for part in parts)]
        seeds = [[pair for part in parts for pair in result[part][task]] for result in having]
        found = [[words_found(wanted, answer) for wanted, answer in seed] for seed in seeds]
        return cls(np.array(found), np.array([len(wanted.split()) for wanted, _ in seeds[0]]))

    def with_words(self, count: int) -> "Score":
        """On the pictures that have this many wanted words."""
        chosen = self.wanted == count
        return Score(self.found[:, chosen], self.wanted[chosen])

    def by_seed(self) -> np.ndarray:
        return self.found.sum(1) / self.wanted.sum()

    def estimate(self) -> Estimate:
        return _estimate(self.found.mean(0), self.wanted)

    def share_of(self, other: "Score") -> Estimate:
        return _estimate(self.found.mean(0), other.found.mean(0))

    def minus(self, other: "Score") -> Estimate:
        return _estimate(self.found.mean(0) - other.found.mean(0), self.wanted)
