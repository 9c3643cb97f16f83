"""The reference model's processor: global-local splitting, and one run of placeholders for each image or video."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature, ProcessorMixin, image_utils

from mmkernels.images.decode import as_pixels
from mmkernels.images.split import resize, split_image
from mmkernels.images.video import check_frames, is_still, load_video

IMAGE, VIDEO = "<image>", "<video>"
# Put in front of a language model's own chat template, which expects each message's content as one string.
FLATTEN_CONTENT = (
    "{% set flat = namespace(messages=[], text='') %}{% for message in messages %}{% set flat.text = '' %}"
    "{% if message['content'] is string %}{% set flat.text = message['content'] %}{% else %}"
    "{% for part in message['content'] %}"
    "{% set flat.text = flat.text + (part['text'] if part['type'] == 'text' else '<' + part['type'] + '>') %}"
    "{% endfor %}{% endif %}"
    "{% set flat.messages = flat.messages + [{'role': message['role'], 'content': flat.text}] %}{% endfor %}"
    "{% set messages = flat.messages %}"
)
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'][0] | upper }}:{{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}A:{% endif %}"
)


def _flatten(nested: Any) -> list[Any]:
    if isinstance(nested, (list, tuple)):
        return [item for part in nested for item in _flatten(part)]
    return [] if nested is None else [nested]


def _videos(nested: Any) -> list[Any]:
    """A video is a file, an array or a list of frames, so only lists of those are unpacked."""
    if not isinstance(nested, (list, tuple)):
        return [] if nested is None else [nested]
    is_frames = nested and all(not isinstance(item, (list, tuple)) and is_still(item) for item in nested)
    return [nested] if is_frames else [video for part in nested for video in _videos(part)]


class ReferenceProcessor(ProcessorMixin):
    """With `max_tiles=0` an image is only resized. A video frame is always one view."""

    def __init__(
        self,
        tokenizer: Any,
        prompt_tokenizer: Any,
        tile: int = 336,
        max_tiles: int = 12,
        tokens_per_view: int = 576,
        image_mean: Sequence[float] = (0.5, 0.5, 0.5),
        image_std: Sequence[float] = (0.5, 0.5, 0.5),
        chat_template: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.tile, self.max_tiles, self.tokens_per_view = tile, max_tiles, tokens_per_view
        self.image_mean, self.image_std = list(image_mean), list(image_std)
        self.image_token, self.image_token_id = IMAGE, tokenizer.convert_tokens_to_ids(IMAGE)
        super().__init__(tokenizer, prompt_tokenizer, chat_template=chat_template)

    def replace_image_token(self, image_inputs: Sequence[Tensor], image_idx: int, **kwargs: Any) -> str:
        return IMAGE * (len(image_inputs[image_idx]) * self.tokens_per_view)

    def _image_views(self, image: Any) -> Tensor:
        if isinstance(image, str) and image.startswith(("data:", "http://", "https://")):  # as chat requests have it
            image = image_utils.load_image(image)
        if self.max_tiles == 0:
            return resize(as_pixels(image), self.tile, self.tile)[None]
        return split_image(as_pixels(image), tile=self.tile, max_tiles=self.max_tiles)[0]

    def _frame_views(self, video: Any) -> Tensor:
        frames = video if isinstance(video, Tensor) else load_video(video)
        check_frames(len(frames))
        return torch.stack([resize(as_pixels(frame), self.tile, self.tile) for frame in frames])

    def __call__(
        self, images: Any = None, text: Any = None, videos: Any = None, audio: Any = None, **kwargs: Any
    ) -> Any:
        """`kwargs` go to the tokenizer. Images and videos fill `text`'s placeholders in order."""
        texts = [text] if isinstance(text, str) else list(text)
        media = {IMAGE: _flatten(images), VIDEO: _videos(videos)}
        for token, given in media.items():
            if (count := sum(sample.count(token) for sample in texts)) != len(given):
                raise ValueError(f"the text has {count} {token} placeholders, but {len(given)} were given")
        views: list[Tensor] = []
        for index, sample in enumerate(texts):
            first, *pieces = sample.replace(VIDEO, IMAGE + VIDEO).split(IMAGE)
            for piece in pieces:
                is_video = piece.startswith(VIDEO)
                views.append(
                    self._frame_views(media[VIDEO].pop(0)) if is_video else self._image_views(media[IMAGE].pop(0))
                )
                first += self.replace_image_token(views, len(views) - 1) + piece.removeprefix(VIDEO)
            texts[index] = first
        tensor_type = kwargs.pop("return_tensors", None)
        data = dict(self.tokenizer(texts, **kwargs))
        self._check_special_mm_tokens(texts, data, modalities=["image"])
        if views:
            pixels = torch.cat(views).float()
            mean, std = (pixels.new_tensor(values).view(3, 1, 1) * 255 for values in (self.image_mean, self.image_std))
            data["pixel_values"] = pixels.sub_(mean).div_(std)
        return BatchFeature(data, tensor_type=tensor_type)
