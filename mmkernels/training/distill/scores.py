"""What a model keeps of the original's answers on held-out questions, and what it costs."""

import re
import statistics
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mmkernels.hf.methods.marks import cache_of
from mmkernels.training.distill import tower
from mmkernels.training.distill.answerer import Answerer
from mmkernels.training.distill.loss import Lesson, same_next_token
from mmkernels.training.distill.questions import Question
from mmkernels.training.distill.teacher import Teacher

# A number, a character of a script that is written without spaces, or a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"\d+(?:[.,]\d+)*|[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+")


@dataclass
class Score:
    """One row of the held-out table. The costs are those of one typical question."""

    answers: list[str]
    same_answer: float  # the share of answers that have the original's words
    same_next_token: float  # along the original's answers
    accuracy: float | None  # on the questions that have an answer in the data
    visual_tokens: int
    kv_cache_bytes: int  # after the prompt
    first_token_seconds: Sequence[float] = ()


def words(text: str) -> list[str]:
    """Without case and punctuation. A text that has no words, such as "+", stands for itself."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold()) or text.split()


def is_correct(answer: str, expected: str) -> bool:
    """Whether the expected words occur in the answer, in a row. A choice's letter must come first: "a" is a word."""
    found, wanted = words(answer), words(expected)
    starts = range(1 if re.fullmatch("[a-z]", " ".join(wanted)) else len(found))
    return any(found[start : start + len(wanted)] == wanted for start in starts)


def typical(teacher: Teacher, questions: Sequence[Question]) -> Question:
    """The one of median length."""
    return sorted(questions, key=teacher.length)[len(questions) // 2]


def score(answerer: Answerer, teacher: Teacher, questions: Sequence[Question]) -> Score:
    answers, originals = answerer.answer(questions), teacher.answer(questions)
    same = [words(answer) == words(original) for answer, original in zip(answers, originals, strict=True)]
    right = [is_correct(answer, each.answer) for answer, each in zip(answers, questions, strict=True) if each.answer]
    agreeing = 0.0
    for group in answerer.groups(questions) if answerer is not teacher else ():
        lesson = Lesson.of(answerer, group, [teacher.reply(question) for question in group])
        agreeing += same_next_token(answerer.model, lesson) * len(group)
    return Score(
        answers,
        statistics.fmean(same),
        1.0 if answerer is teacher else agreeing / len(questions),
        statistics.fmean(right) if right else None,
        *_costs(answerer, typical(teacher, questions)),
    )


@torch.no_grad()
def _costs(answerer: Answerer, question: Question) -> tuple[int, int]:
    """The number of visual tokens, and the size of the keys and values in the cache that the prompt really leaves."""
    model, batch = answerer.model, answerer.batch([question])
    with tower.replaying(model, batch.records):
        cache = cache_of(model.base_model(**tower.to_model(model, batch.inputs), use_cache=True))
    layers = [layer for layer in getattr(cache, "layers", ()) if getattr(layer, "keys", None) is not None]
    visual = torch.isin(batch.inputs["input_ids"], torch.tensor(answerer.placeholder_ids))
    return int(visual.sum()), sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
