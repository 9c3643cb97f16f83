"""Chooses the questions to train on and those to hold out. It reads no more of the data than the run can use."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mmkernels.training.batches import SKIP_ADVICE
from mmkernels.training.data import draw_lots, held_out_mask
from mmkernels.training.distill.questions import (
    DEFAULT_PROMPTS,
    Question,
    image_sample,
    media_digests,
    own_questions,
    with_prompt,
)
from mmkernels.training.distill.settings import Distillation
from mmkernels.training.distill.store import digest
from mmkernels.training.distill.trainer import STEPS
from mmkernels.training.manifest import Manifest, Reading, list_problems
from mmkernels.training.records import Sample
from mmkernels.training.sources import HELD_OUT_SPLITS, TRAINING_SPLITS, image_files, is_image_folder

# The tower and the teacher cost several times what a training step does, so their work is used more than once.
_PROMPTS_AN_IMAGE, _PASSES = 2, 2  # at the least, where the data has no questions
_MOST_PASSES = 4  # over little data, unless the steps are given
_MOST_HELD_OUT_PROMPTS = 4
_READ_TOGETHER, _MOST_THREADS = 32, 8


class _Item(NamedTuple):
    """A record, or an image of a folder."""

    sample: Sample
    media: tuple[str, ...]
    own: list[Question]


@dataclass
class Plan:
    training: list[Question]
    held_out: list[Question]
    steps: int
    problems: list[str]

    @property
    def fingerprint(self) -> str:
        return digest(*[[(each.key, each.answer) for each in part] for part in (self.training, self.held_out)])


@dataclass
class _Source:
    """The samples of a data file or a folder, in an order that the seed and each one's own contents decide."""

    path: str
    samples: Sequence[Sample]
    order: np.ndarray
    frames: int
    problems: list[str] = field(default_factory=list)

    @classmethod
    def open(cls, path: str, splits: Sequence[str], settings: Distillation, cache: Path) -> "_Source":
        if is_image_folder(Path(path)):
            names = image_files(Path(path))
            order = draw_lots(_as_numbers([digest(name) for name in names]), settings.seed).argsort()
            return cls(path, [image_sample(os.path.join(path, name)) for name in names], order, settings.frames)
        reading = Reading(settings.media_root, tuple(settings.ignore_keys), splits, needs_answers=False)
        manifest = Manifest(path, reading, cache)
        manifest.forget()
        order = draw_lots(manifest.digests, settings.seed).argsort(kind="stable")
        return cls(path, manifest, order, settings.frames, list(manifest.problems))

    def items(self) -> Iterator[_Item]:
        """Those with media, decoded a few at a time. Text alone gives both models the same answer."""
        samples = (self.samples[int(index)] for index in self.order)
        with_media = (sample for sample in samples if sample.images or sample.videos)
        with (
            ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads,
            tqdm(desc="Checking images", unit="image", leave=False, delay=2) as bar,
        ):
            while chunk := list(islice(with_media, _READ_TOGETHER)):
                for outcome in threads.map(self._read, chunk):
                    bar.update()
                    if isinstance(outcome, str):
                        self.problems.append(outcome)
                    else:
                        yield outcome

    def _read(self, sample: Sample) -> _Item | str:
        try:
            media = media_digests(sample, self.frames)
        except (ValueError, OSError) as error:
            return sample.problem(error)
        return _Item(sample, media, list(own_questions(sample, media)))


def _as_numbers(digests: Sequence[str]) -> np.ndarray:
    return np.array([int(each[:16], 16) for each in digests], dtype=np.uint64)


def make_plan(settings: Distillation, cache: Path, questions_a_step: int, skip_bad_records: bool) -> Plan:
    """Raises a ValueError that lists the bad records, or that says why there is too little data."""
    draws = (settings.steps or STEPS) * questions_a_step
    share = 0 if settings.eval_data else settings.holdout
    sources = [_Source.open(settings.data, TRAINING_SPLITS, settings, cache)]
    items = _enough(sources[0].items(), draws / (1 - share), at_least=share and settings.eval_questions / share)
    if settings.eval_data:
        sources.append(_Source.open(settings.eval_data, HELD_OUT_SPLITS, settings, cache))
        held = list(islice(sources[1].items(), settings.eval_questions))
    else:
        held = _hold_out(items, share, settings.seed)
    problems = [problem for source in sources for problem in source.problems]
    if problems and not skip_bad_records:
        raise ValueError(f"{list_problems(problems)}\n{SKIP_ADVICE}")
    for source, found in zip(sources, (items, held), strict=False):
        if not found:
            raise ValueError(f"{source.path} has no good record with an image or a video")

    held_out = _ask(held, settings.prompts, settings.eval_questions, _MOST_HELD_OUT_PROMPTS)[: settings.eval_questions]
    unseen = {medium for question in held_out for medium in question.media}
    items = _enough((item for item in items if unseen.isdisjoint(item.media)), draws)
    if not items:
        raise ValueError(
            f"every record of {settings.data} shows an image that is held out, so none is left to train on"
        )
    training = _ask(items, settings.prompts, draws / _PASSES)
    steps = settings.steps or min(STEPS, math.ceil(_MOST_PASSES * len(training) / questions_a_step))
    return Plan(training, held_out, steps, problems)


def _enough(items: Iterator[_Item], draws: float, at_least: float = 0) -> list[_Item]:
    """The first items, as many as this number of draws can use."""
    taken, uses = [], 0
    for item in items:
        taken.append(item)
        uses += len(item.own) or _PROMPTS_AN_IMAGE * _PASSES
        if uses >= draws and len(taken) >= at_least:
            break
    return taken


def _hold_out(items: list[_Item], share: float, seed: int) -> list[_Item]:
    """By the pixels, so all records and all copies of one picture fall on the same side."""
    keys = list(dict.fromkeys(digest(item.media) for item in items))
    if not (keys and share):
        return []
    if len(keys) == 1:
        raise ValueError(
            "the data has only 1 distinct image, but one must be trained on and one held out; add images, "
            "or pass --eval-data or --holdout 0"
        )
    held = {key for key, is_held in zip(keys, held_out_mask(_as_numbers(keys), share, seed), strict=True) if is_held}
    return [item for item in items if digest(item.media) in held]


def _ask(items: list[_Item], given: list[str], wanted: float, most_prompts: float = math.inf) -> list[Question]:
    """The records' own questions, and prompts in rotation: the user's for all images, the defaults for bare ones."""
    prompts = list(dict.fromkeys(given or DEFAULT_PROMPTS))
    to_prompt = {item.media for item in items if given or not item.own}
    count = int(min(max(math.ceil(wanted / max(len(to_prompt), 1)), _PROMPTS_AN_IMAGE), most_prompts, len(prompts)))
    rotation = cycle(prompts)
    questions: dict[str, Question] = {}
    for sample, media, own in items:
        asked = list(own)
        if media in to_prompt:
            to_prompt.remove(media)
            asked += [Question(with_prompt(sample, prompt), media) for prompt in islice(rotation, count)]
        questions |= {question.key: question for question in asked if question.key not in questions}
    return list(questions.values())
