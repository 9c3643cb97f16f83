"""A patched model with its processor, which answers questions in batches and reads each image only once."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import PreTrainedModel, ProcessorMixin

from mmkernels.hf.core.state import family_in
from mmkernels.hf.processing import placeholders
from mmkernels.training.batches import Collator, is_per_token
from mmkernels.training.distill import tower
from mmkernels.training.distill.questions import Question
from mmkernels.training.distill.store import Store
from mmkernels.training.manifest import list_problems
from mmkernels.training.stages import parts_of

Row = dict[str, Tensor]  # one question's input_ids, attention_mask and the like, without padding

# Of one batch of generation. At half a megabyte of cache a token, as in LLaVA-1.5-7B, the tokens come to 8 GB.
_MOST_ROWS, _MOST_TOKENS = 32, 16_384


@dataclass
class Batch:
    inputs: dict[str, Any]
    records: list[tower.Record]  # empty if the inputs hold the pixels


class Reply(NamedTuple):
    tokens: Tensor  # with the one that ended the answer
    states: Tensor  # [tokens, width]: the LM head's input for each, from which its whole distribution follows


@dataclass(frozen=True)
class Setup:
    """What all forms of one model share."""

    cache: Path
    weights: str  # a digest of the original's
    max_new_tokens: int
    workers: int  # processes that decode and preprocess images
    frames: int  # taken from a video file


def progress(items: Iterable[Any], description: str, total: int, unit: str) -> Any:
    """On the main rank, and only if there is work."""
    is_silent = not total or os.environ.get("RANK", "0") != "0"
    return tqdm(items, desc=description, total=total, unit=unit, disable=is_silent)


def split_videos(questions: Sequence[Question]) -> tuple[list[Question], list[list[Question]]]:
    """Those about images alone, and a batch for each other one: not every model takes a video among other samples."""
    return [each for each in questions if not each.sample.videos], [[each] for each in questions if each.sample.videos]


class Answerer:
    """Made by `Teacher`, which is one itself."""

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin, setup: Setup) -> None:
        self.model, self.processor, self.setup = model, processor, setup
        self.family = family = family_in(model)
        self.placeholder_ids = [family.token_id(name) for name in family.inputs]
        self.collator = Collator(processor, self.placeholder_ids, max_length=0, frames=setup.frames)
        # The tower's output can't be kept if it depends on the question, or if the tower trains.
        self.reruns_tower = family.options.prompt_cls or any(
            weight.requires_grad for weight in parts_of(model)["tower"]
        )
        pixels = getattr(processor, "image_processor", processor).to_json_string()
        self.records = Store(setup.cache, "tower", setup.weights, pixels)
        self.settings = processor.to_json_string(), processor.chat_template, setup.weights, setup.frames

    def with_processor(self, processor: ProcessorMixin) -> "Answerer":
        """The same weights behind another processor, such as one that makes more views."""
        processor = copy.copy(processor)
        placeholders.link(processor, self.family)
        return Answerer(self.model, processor, self.setup)

    @property
    def rows(self) -> Store:
        options = self.family.current_options()
        return Store(self.setup.cache, "prompts", self.settings, options.merge_window, options.prompt_cls)

    def prepare(self, questions: Sequence[Question], description: str = "Reading images") -> dict[str, str]:
        """Tokenize the questions and run the tower, unless that is done. Returns the problems, by question's key."""
        rows = self.rows
        problems: dict[str, str] = {}
        by_media: dict[str, list[Question]] = {}
        for question in questions:
            if question.key not in rows or self._needs_record(question):
                by_media.setdefault(question.media_key, []).append(question)
        groups = list(by_media.values())
        workers = min(self.setup.workers, len(groups))
        loader = DataLoader(groups, collate_fn=_Preprocess(self.collator), num_workers=workers)  # type: ignore[arg-type, var-annotated]
        for (question, *_), (encoded, inputs, found) in zip(
            groups, progress(loader, description, len(groups), "image"), strict=True
        ):
            if encoded and self._needs_record(question):
                self.records[question.media_key] = tower.record(self.model, inputs)
            for key, row in encoded.items():
                rows[key] = row
            problems |= found
        return problems

    def require(self, questions: Sequence[Question]) -> None:
        """As `prepare`, but raises if a question can't be used."""
        if problems := self.prepare(questions):
            raise ValueError(list_problems(list(dict.fromkeys(problems.values()))))

    def _needs_record(self, question: Question) -> bool:
        return not (self.reruns_tower or question.sample.videos or question.media_key in self.records)

    def length(self, question: Question) -> int:
        return len(self.rows[question.key]["input_ids"])

    def batch(self, questions: Sequence[Question], answers: Sequence[Tensor] = ()) -> Batch:
        """Prompts padded on the left, for generation; or followed by these answers, and padded on the right."""
        if self.reruns_tower or any(question.sample.videos for question in questions):
            records, (rows, media) = [], _split(self.collator.prompts([question.sample for question in questions]))
        else:
            records, store = [self.records[question.media_key] for question in questions], self.rows
            rows, media = [store[question.key] for question in questions], tower.stand_in_inputs(self.model, records)
        if answers:
            rows = [self._continued(row, answer) for row, answer in zip(rows, answers, strict=True)]
        side, pad = "right" if answers else "left", self.processor.tokenizer.pad_token_id or 0
        tokens = {
            name: pad_sequence([row[name] for row in rows], True, pad if name == "input_ids" else 0, side)
            for name in rows[0]
        }
        return Batch(tokens | media, records)

    def _continued(self, row: Row, answer: Tensor) -> Row:
        values = {"attention_mask": 1, "token_type_ids": self.family.answer_token_type}
        added = {name: row[name].new_full(answer.shape, values.get(name, 0)) for name in row} | {"input_ids": answer}
        return {name: torch.cat((row[name], added[name])) for name in row}

    def groups(self, questions: Sequence[Question]) -> Iterator[list[Question]]:
        """Batches for generation. Like prompts go together, since their answers end at about the same time."""
        questions, videos = split_videos(questions)
        yield from videos
        lengths = {question.key: self.length(question) + self.setup.max_new_tokens for question in questions}
        group: list[Question] = []
        for question in sorted(questions, key=lambda each: (each.prompt, lengths[each.key])):
            longest = max(lengths[each.key] for each in (*group, question))
            if group and (len(group) == _MOST_ROWS or longest * (len(group) + 1) > _MOST_TOKENS):
                yield group
                group = []
            group.append(question)
        if group:
            yield group

    def replies(self, questions: Sequence[Question], description: str) -> Iterator[tuple[Question, Reply]]:
        """The greedy answer to each distinct question, in any order."""
        questions = list({question.key: question for question in questions}.values())
        self.require(questions)
        pairs = (pair for group in self.groups(questions) for pair in zip(group, self._generate(group), strict=True))
        return iter(progress(pairs, description, len(questions), "answer"))

    @torch.no_grad()
    def _generate(self, questions: Sequence[Question]) -> list[Reply]:
        model, batch, steps = self.model.eval(), self.batch(questions), []
        head = model.get_output_embeddings()
        options = {"do_sample": False, "num_beams": 1, "use_cache": True, "return_dict_in_generate": False}
        with (
            head.register_forward_pre_hook(lambda _, args: steps.append(args[0][:, -1].clone())),
            tower.replaying(model, batch.records),
        ):
            inputs = tower.to_model(model, batch.inputs)
            ids = model.generate(**inputs, **options, max_new_tokens=self.setup.max_new_tokens, disable_compile=True)
        answers, states = ids[:, inputs["input_ids"].shape[1] :].cpu(), torch.stack(steps, dim=1).cpu()
        # An answer also ends at a placeholder, which would be taken for a part of an image if it were read back.
        ends = model.generation_config.eos_token_id
        stops = torch.tensor([*([ends] if isinstance(ends, int) else ends or ()), *self.placeholder_ids])
        lengths = ((torch.isin(answers, stops).cumsum(1) == 0).sum(1) + 1).clamp(max=answers.shape[1]).tolist()
        return [Reply(answers[row, :end].clone(), states[row, :end].clone()) for row, end in enumerate(lengths)]

    def answer(self, questions: Sequence[Question]) -> list[str]:
        """The model's greedy answers, in order.

        Args:
            questions: Any number; they are batched.
        """
        texts = {question.key: self.text(reply) for question, reply in self.replies(questions, "Answering")}
        return [texts[question.key] for question in questions]

    def text(self, reply: Reply) -> str:
        return self.processor.tokenizer.decode(reply.tokens, skip_special_tokens=True).strip()


def _split(inputs: dict[str, Any]) -> tuple[list[Row], dict[str, Any]]:
    """A processor's output as each text's row, and what describes the media."""
    per_token = [name for name in inputs if is_per_token(name, inputs)]
    real = inputs["attention_mask"] != 0
    rows = [{name: inputs[name][row, real[row]] for name in per_token if name != "labels"} for row in range(len(real))]
    return rows, {name: value for name, value in inputs.items() if name not in per_token}


class _Preprocess:
    """Encodes the questions about one image, in a loader's worker."""

    def __init__(self, collator: Collator) -> None:
        self.collator = collator

    def __call__(self, groups: list[list[Question]]) -> tuple[dict[str, Row], dict[str, Any], dict[str, str]]:
        """Each good question's row, the media's inputs, and each bad question's problem."""
        rows, problems, decoded = {}, {}, None
        media: dict[str, Any] = {}
        for question in groups[0]:
            sample = question.sample
            try:
                decoded = decoded or self.collator.decode(sample)
                (rows[question.key],), media = _split(self.collator.prompts([sample], [decoded]))
            except (ValueError, RuntimeError, ArithmeticError) as error:  # as processors refuse a sliver of an image
                problems[question.key] = sample.problem(error)
        return rows, media, problems
