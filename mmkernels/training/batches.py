"""Turns samples into model inputs whose labels are the answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from mmkernels.hf.methods.prompts import IGNORED
from mmkernels.hf.processing.answers import answer_mask, chat_markers
from mmkernels.images.decode import load_image
from mmkernels.images.video import load_video
from mmkernels.training.manifest import Sample


class Collator:
    def __init__(self, processor: Any, placeholder_ids: Sequence[int], max_length: int, frames: int = 30) -> None:
        self.processor, self.max_length, self.frames = processor, max_length, frames
        self.placeholder_ids, self.markers = torch.tensor(placeholder_ids), chat_markers(processor)
        self.control_tokens = [
            str(token) for token in processor.tokenizer.added_tokens_decoder.values() if token.special
        ]

    def __call__(self, samples: Sequence[Sample]) -> dict[str, Any]:
        inputs = self._encode(samples)
        shape = inputs["input_ids"].shape
        return {
            name: value[:, : self.max_length]
            if torch.is_tensor(value) and value.shape == shape and "pixel" not in name
            else value
            for name, value in inputs.items()
        }

    def _encode(self, samples: Sequence[Sample]) -> dict[str, Any]:
        texts, images, videos = zip(*[self._load(sample) for sample in samples], strict=True)
        media = {"images": list(images)} if any(images) else {}
        media |= {"videos": [video for row in videos for video in row]} if any(videos) else {}
        tokenizer = self.processor.tokenizer
        has_bos = tokenizer.bos_token is not None and texts[0].startswith(tokenizer.bos_token)
        options = {"padding": True, "padding_side": "right", "add_special_tokens": not has_bos, "return_tensors": "pt"}
        inputs = dict(self.processor(text=list(texts), **media, **options))
        ids = inputs["input_ids"]
        answers = torch.tensor([answer_mask(tokenizer, row, self.markers) for row in ids.tolist()]) & (
            inputs["attention_mask"] != 0
        )
        for sample, row, answer in zip(samples, ids, answers, strict=True):
            self._check_row(sample, row, answer)
        return inputs | {"labels": ids.masked_fill(~answers, IGNORED)}

    def _load(self, sample: Sample) -> tuple[str, list[Any], list[Any]]:
        try:
            for part in (part for message in sample.messages for part in message["content"]):
                for token in self.control_tokens:
                    if token in part.get("text", ""):
                        raise ValueError(f"the text holds {token}, which the tokenizer would read as a control token")
            images = [load_image(image) for image in sample.images]
            clips = [load_video(video, self.frames) for video in sample.videos]
            videos = [np.stack([np.asarray(frame.resize(frames[0].size)) for frame in frames]) for frames in clips]
        except (ValueError, OSError) as error:
            raise ValueError(f"{sample.where}: {error}") from error
        return self.processor.apply_chat_template(sample.messages), images, videos

    def _check_row(self, sample: Sample, ids: torch.Tensor, answer: torch.Tensor) -> None:
        found, wanted = int((answer[1:] & ~answer[:-1]).sum()), len(sample.messages) // 2
        advice = f"max_length {self.max_length}; raise it, or use fewer tiles or a larger merge_window"
        if found != wanted:
            raise ValueError(
                f"{sample.where}: {found} answers were found in the chat text, but the record has {wanted}"
            )
        if torch.isin(ids[self.max_length :], self.placeholder_ids).any():
            raise ValueError(f"{sample.where}: an image's tokens run past {advice}")
        if not answer[: self.max_length].any():
            raise ValueError(f"{sample.where}: no answer token is within {advice}")

    def inspect(self, samples: Sequence[Sample]) -> tuple[bool, str | None]:
        """Whether the sample is cut, and what is wrong with it."""
        try:
            return self._encode(samples)["input_ids"].shape[1] > self.max_length, None
        except ValueError as error:
            return False, str(error) if samples[0].where in str(error) else f"{samples[0].where}: {error}"


def check_samples(samples: Sequence[Sample], collator: Collator, workers: int = 0) -> int:
    """Encode every sample once, so that a bad one stops the run before it starts. Returns how many are cut short."""
    loader: Any = DataLoader(samples, collate_fn=collator.inspect, num_workers=workers)  # type: ignore[arg-type]
    cut = 0
    for is_cut, problem in tqdm(loader, desc="Checking samples", leave=False):
        if problem:
            raise ValueError(problem)
        cut += is_cut
    return cut
