"""Finds the assistant's answers in tokenized chat text, so that a prompt_mask can leave them out."""

from bisect import bisect_left
from itertools import accumulate
from typing import Any

_PROBES = ("QuestionOne", "AnswerOne", "QuestionTwo")


def _squeeze(text: str) -> str:
    """Tokenizers differ in where they keep white space, so matching ignores it."""
    return "".join(text.split())


def chat_markers(processor: Any) -> tuple[str, str]:
    """The text that the chat template puts before an answer and after it; empty without a template."""
    if not processor.chat_template:
        return "", ""
    turns = zip(("user", "assistant", "user"), _PROBES, strict=True)
    text = processor.apply_chat_template(
        [{"role": role, "content": [{"type": "text", "text": t}]} for role, t in turns]
    )
    opening, _, rest = _squeeze(text).partition(_PROBES[0])[2].partition(_PROBES[1])
    return opening, rest.partition(_PROBES[2])[0]


def answer_mask(tokenizer: Any, ids: list[int], markers: tuple[str, str]) -> list[bool]:
    """True on each answer and the end-of-turn token that closes it."""
    opening, closing = markers
    mask = [False] * len(ids)
    if not opening:
        return mask
    pieces = {token: _squeeze(tokenizer.decode([token])) for token in set(ids)}
    text = "".join(pieces[token] for token in ids)
    ends = list(accumulate(len(pieces[token]) for token in ids))
    found = text.find(opening)
    while found >= 0:
        start = found + len(opening)
        stop = text.find(closing, start) if closing else -1
        first = bisect_left(ends, start) + 1
        end = len(ids) if stop < 0 else bisect_left(ends, stop + 1)
        end += end < len(ids) and ids[end] in tokenizer.added_tokens_decoder
        while first < end and not pieces[ids[first]]:  # white space after the opening belongs to the prompt
            first += 1
        mask[first:end] = [True] * (end - first)
        found = -1 if stop < 0 else text.find(opening, stop)
    return mask
