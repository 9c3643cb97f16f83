"""Turns samples into model inputs whose labels are the answers."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from mmkernels.hf.processing.answers import Chat
from mmkernels.hf.processing.prompt import IGNORED
from mmkernels.images.decode import load_image
from mmkernels.images.video import load_video
from mmkernels.training.files import writing
from mmkernels.training.manifest import list_problems
from mmkernels.training.processor import ReferenceProcessor
from mmkernels.training.records import Message, Sample

SKIP_ADVICE = "Pass --skip-bad-records to train without bad records"
_PACE_SECONDS = 5  # of checking, after which the pace shows whether all samples can be checked in time


class Media(NamedTuple):
    images: list[Image.Image]
    videos: list[np.ndarray]


def is_per_token(name: str, inputs: Mapping[str, Any]) -> bool:
    """Whether this output of a processor has a value for each token."""
    value = inputs[name]
    return torch.is_tensor(value) and value.shape == inputs["input_ids"].shape and "pixel" not in name


class Collator:
    """In a run of format 1, blanks that begin an answer count as prompt, and a processor may drop video frames."""

    def __init__(
        self,
        processor: Any,
        placeholder_ids: Sequence[int],
        max_length: int,
        frames: int = 30,
        as_format_1: bool = False,
    ) -> None:
        self.processor, self.max_length, self.frames, self.as_format_1 = processor, max_length, frames, as_format_1
        self.placeholder_ids, self.chat = torch.tensor(placeholder_ids), Chat(processor)
        self.takes_video = hasattr(processor, "video_processor") or isinstance(processor, ReferenceProcessor)
        self.control_tokens = [
            str(token) for token in processor.tokenizer.added_tokens_decoder.values() if token.special
        ]

    def __call__(self, samples: Sequence[Sample]) -> dict[str, Any]:
        inputs = self._encode(samples)
        return {
            name: value[:, : self.max_length] if is_per_token(name, inputs) else value for name, value in inputs.items()
        }

    def prompts(self, samples: Sequence[Sample], decoded: Sequence[Media] = ()) -> dict[str, Any]:
        """Model inputs for samples that end with a question, whole. `decoded` is their media, if that is at hand."""
        texts = [self.render(sample, self.processor.prompt_text) for sample in samples]
        inputs = self._process(texts, decoded or [self.decode(sample) for sample in samples])
        for sample, ids in zip(samples, inputs["input_ids"], strict=True):
            self._check_media(sample, ids)
        return inputs

    def _process(self, texts: list[str], decoded: Sequence[Media]) -> dict[str, Any]:
        images, videos = zip(*decoded, strict=True)
        media = {"images": list(images)} if any(images) else {}
        media |= {"videos": [video for row in videos for video in row]} if any(videos) else {}
        tokenizer = self.processor.tokenizer
        has_bos = tokenizer.bos_token is not None and texts[0].startswith(tokenizer.bos_token)
        options = {"padding": True, "padding_side": "right", "add_special_tokens": not has_bos, "return_tensors": "pt"}
        if any(videos) and hasattr(self.processor, "video_processor") and not self.as_format_1:
            options["do_sample_frames"] = False  # they are sampled already
        return dict(self.processor(text=texts, **media, **options))

    def _encode(self, samples: Sequence[Sample]) -> dict[str, Any]:
        texts = [self.render(sample, self._conversation) for sample in samples]
        inputs = self._process(texts, [self.decode(sample) for sample in samples])
        ids, real = inputs["input_ids"], inputs["attention_mask"] != 0
        answers = torch.zeros_like(real)
        for row, (sample, text) in enumerate(zip(samples, texts, strict=True)):
            answers[row, real[row]] = self._answers(ids[row, real[row]].tolist(), text)
            self._check_row(sample, ids[row], answers[row])
        if "prompt_mask" in inputs:
            inputs["prompt_mask"] = real & ~answers
        return inputs | {"labels": ids.masked_fill(~answers, IGNORED)}

    def _answers(self, ids: list[int], text: str) -> Tensor:
        answers = self.chat.read(ids, self.chat.structure(text)).answers
        for index in range(1, len(ids)) if self.as_format_1 else ():
            answers[index] &= answers[index - 1] or bool(self.chat.piece(ids[index]))
        return torch.from_numpy(answers)

    def text_problem(self, sample: Sample) -> str | None:
        for part in (part for message in sample.messages for part in message["content"] if "text" in part):
            for token in self.control_tokens:
                if token in part["text"]:
                    return f"{sample.where}: the text holds {token}, which the tokenizer would read as a control token"
        return None

    def decode(self, sample: Sample) -> Media:
        if sample.videos and not self.takes_video:
            raise ValueError(f"{sample.where}: this model's processor takes no video; give the frames as images")
        try:
            images = [load_image(image) for image in sample.images]
            clips = [load_video(video, self.frames) for video in sample.videos]
            videos = [np.stack([np.asarray(frame.resize(frames[0].size)) for frame in frames]) for frames in clips]
        except (ValueError, OSError) as error:
            raise ValueError(f"{sample.where}: {error}") from error
        return Media(images, videos)

    def _conversation(self, messages: list[Message]) -> str:
        self.chat.remember(self.processor.apply_chat_template, messages)
        return self.processor.apply_chat_template(messages)

    def render(self, sample: Sample, render: Callable[[list[Message]], str]) -> str:
        if problem := self.text_problem(sample):
            raise ValueError(problem)
        try:
            text = render(sample.messages)
        except (ValueError, TemplateError) as error:
            raise ValueError(f"{sample.where}: {error}") from error
        first = sample.messages[0]
        if first["role"] == "system" and not all(part["text"].strip() in text for part in first["content"]):
            raise ValueError(f"{sample.where}: the model's chat template leaves out the system turn")
        return text

    def _check_media(self, sample: Sample, ids: Tensor) -> None:
        if (sample.images or sample.videos) and not torch.isin(ids, self.placeholder_ids).any():
            raise ValueError(f"{sample.where}: the model's chat template leaves out the media")

    def _check_row(self, sample: Sample, ids: Tensor, answer: Tensor) -> None:
        found, wanted = int((answer[1:] & ~answer[:-1]).sum()), len(sample.messages) // 2
        advice = f"max_length {self.max_length}; raise it, or use fewer tiles or a larger merge_window"
        if found != wanted:
            raise ValueError(
                f"{sample.where}: {found} answers were found in the chat text, but the record has {wanted}"
            )
        self._check_media(sample, ids)
        if torch.isin(ids[self.max_length :], self.placeholder_ids).any():
            raise ValueError(f"{sample.where}: an image's tokens run past {advice}")
        if not answer[: self.max_length].any():
            raise ValueError(f"{sample.where}: no answer token is within {advice}")

    def inspect(self, samples: Sequence[Sample]) -> tuple[bool, str | None]:
        """Whether the one sample is cut, and what is wrong with it."""
        try:
            return self._encode(samples)["input_ids"].shape[1] > self.max_length, None
        except ValueError as error:
            return False, samples[0].problem(error)


class CheckingCollator:
    """Names the bad samples that turn up during training. With a file to list them in, it leaves them out."""

    def __init__(self, collator: Collator, spares: Sequence[Sample], skipped: Path | None) -> None:
        self.collator, self.spares, self.skipped = collator, spares, skipped

    def __call__(self, samples: Sequence[Sample]) -> dict[str, Any]:
        try:
            return self.collator(samples)
        except ValueError:
            verdicts = [self.collator.inspect([sample])[1] for sample in samples]
            if not (problems := [problem for problem in verdicts if problem]):
                raise
        if self.skipped is None:
            raise ValueError(f"{list_problems(problems)}\n{SKIP_ADVICE}; the run then resumes from its last checkpoint")
        with writing(self.skipped), self.skipped.open("a", encoding="utf-8") as file:
            for problem in problems:
                print(problem, file=file)
                print(f"Skipped {problem}", file=sys.stderr)
        if good := [sample for sample, problem in zip(samples, verdicts, strict=True) if not problem]:
            return self.collator(good)
        for spare in self.spares:  # every rank must take the step
            if not self.collator.inspect([spare])[1]:
                return self.collator([spare])
        raise ValueError(f"every record is bad, such as {problems[0]}")


class Findings(NamedTuple):
    checked: int
    cut: int  # the number that are longer than max_length
    problems: dict[int, str]  # by index


def find_bad_samples(
    samples: Sequence[Sample], collator: Collator, workers: int = 0, seconds: float | None = None
) -> Findings:
    """Encode each sample once. If all would take more than `seconds`, stop after a few."""
    loader: Any = DataLoader(samples, collate_fn=collator.inspect, num_workers=workers)  # type: ignore[arg-type]
    checked, cut, problems, started = 0, 0, {}, None
    for is_cut, problem in tqdm(loader, desc="Checking samples", leave=False):
        if problem:
            problems[checked] = problem
        checked, cut, started = checked + 1, cut + is_cut, started or time.monotonic()
        elapsed = time.monotonic() - started
        if (
            seconds is not None
            and elapsed >= min(_PACE_SECONDS, seconds)
            and elapsed * len(samples) >= seconds * checked
        ):
            break
    return Findings(checked, cut, problems)


def check_samples(samples: Sequence[Sample], collator: Collator, workers: int = 0) -> int:
    """Raises a ValueError that lists all samples that can't be encoded. Returns how many are cut short."""
    found = find_bad_samples(samples, collator, workers)
    if found.problems:
        raise ValueError(list_problems(list(found.problems.values())))
    return found.cut
