"""Finds the assistant's answers in tokenized chat text.

A chat template puts an opening before each answer and a closing after it. Users' text may hold the same words, as in
a question that quotes "ASSISTANT:", so a conversation's structure is noted when the template renders it.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from hashlib import blake2b
from itertools import accumulate, count
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

_KEYS = count()
_REMEMBERED = 10_000  # conversations between their rendering and their tokenizing
_PROBE_TEXTS = {"QuestionOne": "user", "AnswerOne": "assistant", "QuestionTwo": "user"}
_PROBE = [{"role": role, "content": [{"type": "text", "text": text}]} for text, role in _PROBE_TEXTS.items()]
_PROBE_QUESTION = _PROBE[:1]


class Markers(NamedTuple):
    """Without white space. The opening is empty if the template marks no answers."""

    opening: str = ""
    closing: str = ""
    gap: tuple[int, ...] = ()  # the blank tokens that end a generation prompt
    is_plain: bool = True  # the opening has no control token, so users may well write it


class Structure(NamedTuple):
    """Which occurrences of each marker in a text, counted from 0, are users' words and not the template's."""

    quoted_openings: frozenset[int] = frozenset()
    quoted_closings: frozenset[int] = frozenset()


class Reading(NamedTuple):
    answers: np.ndarray  # bool: each answer and the end-of-turn token that closes it
    open_from: int  # where a last turn begins that no opening ends; the length, if there is none
    is_ambiguous: bool  # markers repeat out of turn, so more than the answers may be marked


def _squeeze(text: str) -> str:
    """Tokenizers differ in where they keep white space, so matching ignores it."""
    return "".join(text.split())


def _digest(text: str) -> bytes:
    return blake2b(_squeeze(text).encode(errors="replace"), digest_size=16).digest()


def _keep(memory: dict[bytes, Structure], text: str, structure: Structure) -> None:
    memory.pop(_digest(text), None)
    memory[_digest(text)] = structure
    if len(memory) > _REMEMBERED:
        memory.pop(next(iter(memory)), None)


def _occurrences(marker: str, text: str, without: Collection[int] = ()) -> list[int]:
    found = re.finditer(re.escape(marker), text) if marker else ()
    return [match.start() for number, match in enumerate(found) if number not in without]


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of conversations in which `change` was applied to all that people wrote."""
    if isinstance(value, (list, tuple)):
        return [_with_texts(item, change) for item in value]
    if isinstance(value, dict):
        return value | {key: _with_texts(value[key], change) for key in ("content", "text") if key in value}
    return change(value) if isinstance(value, str) else value


class Chat:
    """How one processor writes conversations. It follows changes to the processor's template."""

    by_key: ClassVar[WeakValueDictionary[int, "Chat"]] = WeakValueDictionary()  # a compiled graph can hold only a key

    def __init__(self, processor: Any) -> None:
        self.processor, self.key = processor, next(_KEYS)
        self.by_key[self.key] = self
        self._probed: tuple[str, Markers] = "", Markers()
        self._pieces: dict[int, str] = {}
        self._structures: dict[bytes, Structure] = {}  # by a digest of the text
        self._quoting_prompts: dict[bytes, Structure] = {}  # by a digest of the tokens' text

    def __getstate__(self) -> dict[str, Any]:
        return {"processor": self.processor}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Chat.__init__(self, state["processor"])

    @property
    def markers(self) -> Markers:
        template = str(getattr(self.processor, "chat_template", None) or "")
        if template != self._probed[0]:
            self._probed = template, self._probe() if template else Markers()
        return self._probed[1]

    def _probe(self) -> Markers:
        question, answer, next_question = _PROBE_TEXTS
        tokenizer, render = self.processor.tokenizer, self.processor.apply_chat_template
        opening, _, rest = _squeeze(render(_PROBE)).partition(question)[2].partition(answer)
        asked = tokenizer.encode(render(_PROBE_QUESTION, add_generation_prompt=True), add_special_tokens=False)
        end = len(asked)
        while end and not self.piece(asked[end - 1]):
            end -= 1
        is_plain = not any(str(token) in opening for token in tokenizer.added_tokens_decoder.values() if token.special)
        return Markers(opening, rest.partition(next_question)[0], tuple(asked[end:]), is_plain)

    def piece(self, token: int) -> str:
        """A token's text, without white space."""
        if token not in self._pieces:
            self._pieces[token] = _squeeze(self.processor.tokenizer.decode([token]))
        return self._pieces[token]

    def remember(self, render: Callable[..., Any], conversation: Any, *args: Any, **kwargs: Any) -> None:
        """Note the structure of what `render`, a stock `apply_chat_template`, makes of these arguments."""
        if conversation is _PROBE or conversation is _PROBE_QUESTION or not self.markers.opening:
            return
        opening, closing = self.markers[:2]
        kwargs = {name: value for name, value in kwargs.items() if name != "sanitize_control_tokens"}
        kwargs |= {"tokenize": False, "return_dict": False, "return_assistant_tokens_mask": False}

        def rendered(change: Callable[[str], str]) -> list[str]:
            texts = render(_with_texts(conversation, change), *args, **kwargs)
            return [_squeeze(text) for text in ([texts] if isinstance(texts, str) else texts)]

        # With the last character of each marker changed in users' text, the markers that are left are the template's.
        blunt = str.maketrans(dict.fromkeys(opening[-1:] + closing[-1:], "\ufffd"))
        for text, blunted in zip(rendered(str), rendered(lambda text: text.translate(blunt)), strict=True):
            if len(text) != len(blunted):  # the template rewrites its input, so only the text can be read
                continue
            quoted = [
                frozenset(n for n, at in enumerate(_occurrences(marker, text)) if not blunted.startswith(marker, at))
                for marker in (opening, closing)
            ]
            _keep(self._structures, text, Structure(*quoted))

    def structure(self, text: str) -> Structure | None:
        """None unless `text` was rendered lately."""
        return self._structures.get(_digest(text))

    def read(
        self,
        ids: Sequence[int],
        structure: Structure | None = None,
        *,
        media: Sequence[int] = (),
        prompt_ends: Collection[int] = (),
        continues: bool = False,
    ) -> Reading:
        """Find the answers in one sequence without padding. In doubt, a token counts as answer.

        Args:
            ids: The tokens.
            structure: That of their text, if it is known.
            media: The indices of placeholders, which no answer holds.
            prompt_ends: Indices at which a prompt is known to end. They decide between repeated openings.
            continues: Whether `ids` continue a conversation, and so may begin within an answer.
        """
        opening, closing, gap, is_plain = self.markers
        pieces = [self.piece(token) for token in ids]
        text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
        # A trainer may append a completion to a prompt's tokens, and show the model nothing else.
        if structure is not None and any(structure) and text.endswith(opening):
            _keep(self._quoting_prompts, text, structure)
        elif structure is None and self._quoting_prompts:
            prefixes = (text[: at + len(opening)] for at in reversed(_occurrences(opening, text)))
            structure = next(filter(None, (self._quoting_prompts.get(_digest(prefix)) for prefix in prefixes)), None)
        quoted, is_guess = structure or Structure(), structure is None and is_plain
        openings = _occurrences(opening, text, quoted.quoted_openings)
        closings = _occurrences(closing, text, quoted.quoted_closings)
        images = [ends[index] - len(pieces[index]) for index in media]

        def following(offsets: list[int], start: int) -> int:
            index = bisect_left(offsets, start)
            return offsets[index] if index < len(offsets) else len(text)

        def first_token(at: int) -> int:
            """Of the answer whose opening is at this offset. A token that is part of both belongs to the answer."""
            last = bisect_left(ends, at + len(opening))
            first = last + (ends[last] == at + len(opening))
            return first + len(gap) * (tuple(ids[first : first + len(gap)]) == gap)

        def end_token(at: int) -> int:
            """Past the answer whose closing is at this offset, and past the control token that begins the closing."""
            end = bisect_right(ends, at)
            return end + (end < len(ids) and ids[end] in self.processor.tokenizer.added_tokens_decoder)

        answers, is_ambiguous, turn, open_from = np.zeros(len(ids), dtype=bool), False, 0, 0
        if continues and (stop := following(closings, 0)) < min(following(openings, 0), following(images, 0)):
            answers[: end_token(stop)] = True
        while (start := following(openings, turn)) < len(text):
            stop = following(closings, start + len(opening))
            if is_guess:
                rivals = [at for at in openings if start <= at < stop]
                known = [at for at in rivals if first_token(at) in prompt_ends]
                start = known[0] if known else start
                limit = min(following(openings, stop + len(closing)), following(images, stop))
                stops = [at for at in closings if stop <= at < limit] or [stop]
                stop = stops[-1]
                is_ambiguous |= len(stops) > 1 or (len(rivals) > 1 and not known)
            open_from = end_token(stop)
            answers[first_token(start) : open_from] = True
            turn = stop + len(closing)
        return Reading(answers, open_from, is_ambiguous)
