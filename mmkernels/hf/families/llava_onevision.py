"""LLaVA-NeXT, plus a cap on the stitched grid, one view an image in multi-image samples, and video at half size."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.processing_utils import MultiModalData

from mmkernels.hf.core.overrides import override
from mmkernels.hf.families.base import Grid, Inputs
from mmkernels.hf.families.llava_next import LlavaNext, NextProcessor, Size
from mmkernels.hf.processing.placeholders import Sizes


class OnevisionProcessor(NextProcessor):
    _mmkernels: "LlavaOnevision"
    video_token: str

    def replace_image_token(self, image_inputs: Inputs, image_idx: int, **kwargs: Any) -> str:
        _, lengths = list(self._mmkernels.images("image", image_inputs))[image_idx]
        return self.image_token * sum(lengths)

    def replace_video_token(self, video_inputs: Inputs, video_idx: int, **kwargs: Any) -> str:
        return self.video_token * self._video_tokens(len(video_inputs["pixel_values_videos"][video_idx]))

    def _video_tokens(self, frames: int) -> int:
        return frames * math.prod(self._mmkernels.frame_grid()) + 1

    def _get_num_multimodal_tokens(
        self, image_sizes: Sizes | None = None, video_sizes: Sizes | None = None, **kwargs: Any
    ) -> MultiModalData:
        counts = super()._get_num_multimodal_tokens(image_sizes, **kwargs)
        if video_sizes is not None:
            counts.num_video_tokens = [self._video_tokens(frames) for frames, *_ in video_sizes]
        return counts


class LlavaOnevision(LlavaNext):
    name = "LLaVA-OneVision"
    model_types = ("llava_onevision",)
    inputs: ClassVar[dict[str, str]] = {"image": "pixel_values", "video": "pixel_values_videos"}
    processor_mixin = OnevisionProcessor

    def frame_grid(self) -> Grid:
        rows, cols = self.merger.merged_grid(self.grid())
        return (rows + 1) // 2, (cols + 1) // 2

    def stitch(self, tiles: Tensor, size: Size) -> Tensor:
        grid = super().stitch(tiles, size)
        most_tiles = int(self.config.vision_aspect_ratio.removeprefix("anyres_max_"))
        ratio = math.sqrt(grid.shape[1] * grid.shape[2] / (most_tiles * tiles.shape[1]))
        return _resize(grid[None], [max(int(side // ratio), 1) for side in grid.shape[1:]])[0] if ratio > 1.1 else grid

    def images(self, modality: str, inputs: Inputs) -> Iterator[tuple[int, list[int]]]:
        if modality == "video":
            videos = inputs.get("pixel_values_videos", inputs.get("pixel_values"))
            if videos is None:
                raise ValueError("frame_positions needs frame_ids beside videos that are already encoded")
            frames, length = videos.shape[1], math.prod(self.frame_grid())
            yield from [(frames, [length] * (frames - 1) + [length + 1])] * videos.shape[0]  # a newline ends it
            return
        counts = inputs.get("batch_num_images")
        is_alone = None if counts is None else [count == 1 for count in counts for _ in range(count)]
        for index, image in enumerate(super().images(modality, inputs)):
            yield image if is_alone is None or is_alone[index] else (1, [self.tokens_per_view() + 1])

    def install_merger(self, base: PreTrainedModel) -> None:
        super().install_merger(base)
        override(base, "apply_pooling", _halve_frames, self)


def _resize(grids: Tensor, size: Sequence[int]) -> Tensor:
    return torch.nn.functional.interpolate(grids, size, mode="bilinear")


def _halve_frames(
    base: PreTrainedModel, stock: Callable[..., Tensor], family: LlavaOnevision, image_features: Tensor
) -> Tensor:
    grids = image_features.unflatten(1, family.merger.merged_grid(family.grid())).permute(0, 3, 1, 2)
    return _resize(grids, family.frame_grid()).flatten(2).transpose(1, 2)
