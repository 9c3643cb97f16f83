"""A question about an image, and what identifies it."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from PIL import Image

from mmkernels.images.decode import load_image
from mmkernels.images.video import load_video
from mmkernels.training.distill.store import digest
from mmkernels.training.records import Message, Sample

# Most ask for a short answer, which costs the least, and of which each token depends on the image.
DEFAULT_PROMPTS = (
    "What object is this?",
    "Read all the words.",
    "Describe this image in one sentence.",
    "What colors do you see, and where?",
    "What is the main subject? Answer with a word or phrase.",
    "What text can you read in the image?",
    "How many objects are there, and what are they?",
    "Describe the image in detail.",
    "What is on the left, and what is on the right?",
    "Write a short caption.",
    "What is happening here?",
    "What kind of picture is this, and what is in the background?",
)


class Question(NamedTuple):
    sample: Sample  # its last turn is the user's
    media: tuple[str, ...]  # a digest of the pixels of each image and video
    answer: str | None = None  # the data's own, which is only used for scoring

    @classmethod
    def about(cls, image: str | os.PathLike[str] | bytes, prompt: str, answer: str | None = None) -> "Question":
        """One question about one image.

        Args:
            image: A path, or a file's bytes.
            prompt: The question's text.
            answer: The right answer, if it is known.
        """
        sample = image_sample(image if isinstance(image, bytes) else os.fspath(image))
        return cls(with_prompt(sample, prompt), media_digests(sample), answer)

    @property
    def media_key(self) -> str:
        return digest(self.media)

    @property
    def key(self) -> str:
        return digest(self.media, self.sample.messages)

    @property
    def prompt(self) -> str:
        return text_of(self.sample.messages[-1])


def image_sample(image: str | bytes) -> Sample:
    """A sample with no turns."""
    return Sample(image if isinstance(image, str) else "an embedded image", [], [image], [])


def text_of(message: Message) -> str:
    return "".join(part.get("text", "") for part in message["content"]).strip()


def with_prompt(sample: Sample, prompt: str) -> Sample:
    """The sample's media and then the prompt, as `mmkernels ask` puts them."""
    media = [{"type": "image"} for _ in sample.images] + [{"type": "video"} for _ in sample.videos]
    return sample._replace(messages=[{"role": "user", "content": [*media, {"type": "text", "text": prompt}]}])


def own_questions(sample: Sample, media: tuple[str, ...]) -> Iterator[Question]:
    """Each question of a record that can see all its media, after the turns that lead up to it."""
    messages = sample.messages
    with_media = [index for index, turn in enumerate(messages) if any("text" not in part for part in turn["content"])]
    for index in range(with_media[-1], len(messages), 2) if with_media else ():
        answer = text_of(messages[index + 1]) if index + 1 < len(messages) else None
        yield Question(sample._replace(messages=messages[: index + 1]), media, answer)


def media_digests(sample: Sample, frames: int = 30) -> tuple[str, ...]:
    """Of the pixels as a viewer shows them, so a picture is known under any name and in any lossless format."""
    media = [[load_image(image)] for image in sample.images] + [load_video(video, frames) for video in sample.videos]
    return tuple(map(_pixels_digest, media))


def _pixels_digest(frames: Iterable[Image.Image]) -> str:
    return digest(*[digest(frame.size, frame.tobytes()) for frame in frames])
