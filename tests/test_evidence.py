"""The evidence's scores are right, its splits are apart, and its page shows the committed results."""

import itertools
import re

import numpy as np
import pytest

from benchmarks.evidence import pictures, report, scores
from benchmarks.evidence.__main__ import experiments


def test_the_tables_are_those_of_the_committed_results():
    page = (report.DOCS / "evidence.md").read_text("utf-8")
    assert report.with_tables(re.sub(r"(?s)(<!-- \w+ -->).*?\1", r"\1\1", page)) == page


def test_every_experiment_has_a_result_and_every_result_an_experiment():
    kept = {path.stem for path in (scores.machine.RESULTS / "evidence").glob("*.json")}
    assert set(experiments(seeds=1)) <= kept <= set(experiments(seeds=10))


@pytest.mark.parametrize(
    ("wanted", "answer", "found"),
    [("goat", "There is a Goat.", 1), ("hen", "A kitchen.", 0), ("ought dusty", '"thought", "dusty"', 1), ("a", "", 0)],
)
def test_only_whole_words_count(wanted, answer, found):
    assert scores.words_found(wanted, answer) == found


def test_intervals_are_binomial_and_comparisons_are_paired():
    found = np.arange(400)[None] % 2
    score = scores.Score(found, np.ones(400))
    assert score.estimate() == pytest.approx((0.5, 0.451, 0.549), abs=0.006)
    assert score.minus(score) == (0, 0, 0)
    assert scores.Score(np.concatenate([found, 0 * found]), score.wanted).share_of(score) == (0.5, 0.5, 0.5)


def test_a_score_splits_by_the_words_on_a_page():
    score = scores.Score(np.array([[1, 1, 0, 2]]), np.array([1, 2, 1, 2]))
    assert [score.with_words(count).estimate().value for count in (1, 2)] == [0.5, 0.75]


@pytest.mark.skipif(not all(path.exists() for path in pictures.NEEDS), reason=f"needs {pictures.PACKAGES}")
def test_the_splits_share_no_name_picture_or_word():
    stamps, words = pictures.stamps_by_split(), pictures.words_by_split(set(pictures.DICTIONARY.read_text().split()))
    marks = [{name for name, _ in stamps[split]} | {path.read_bytes() for _, path in stamps[split]} for split in stamps]
    stems = [{word[:4] for word in words[split]} for split in pictures.SIZES]
    for first, second in (*itertools.combinations(marks, 2), *itertools.combinations(stems, 2)):
        assert first and second and first.isdisjoint(second)
    large = {mark for name, path in pictures.large_stamps() for mark in (name, path.read_bytes())}
    assert all(large.isdisjoint(held) for split, held in zip(stamps, marks, strict=True) if split != "train")
