"""LLaVA-NeXT stitches an image's tiles into one grid, crops the padding, and ends each row with a newline token."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.llava_next.modeling_llava_next import get_anyres_image_grid_shape, unpad_image

from mmkernels.hf.core.overrides import override_by_keyword
from mmkernels.hf.families.base import Grid, Inputs, Layout
from mmkernels.hf.families.llava import Llava
from mmkernels.hf.processing.placeholders import Patched

Size = Sequence[int] | Tensor  # an image's height and width


class NextProcessor(Patched):
    """The stock methods count through _get_number_of_features, so there is nothing to shorten afterwards."""

    _mmkernels: "LlavaNext"

    def _merge_runs(self, text: str, token: str) -> str:
        return text

    def _saved_per_view(self) -> int:
        return 0

    def _get_number_of_features(self, orig_height: int, orig_width: int, height: int, width: int) -> int:
        family = self._mmkernels
        # The stock callers take one off for a dropped CLS.
        dropped = self.vision_feature_select_strategy == "default"
        return sum(family.frame_lengths([orig_height, orig_width])) + dropped


class LlavaNext(Llava):
    name = "LLaVA-NeXT"
    model_types = ("llava_next",)
    processor_mixin: ClassVar[type[Patched]] = NextProcessor

    def tile_grid(self, size: Size) -> Grid:
        return get_anyres_image_grid_shape(size, self.config.image_grid_pinpoints, self.config.vision_config.image_size)

    def stitch(self, tiles: Tensor, size: Size) -> Tensor:
        """[tiles, tokens, C] to [C, H, W]."""
        cells = tiles.view(*self.tile_grid(size), *self.merger.merged_grid(self.grid()), -1)
        return unpad_image(cells.permute(4, 0, 2, 1, 3).flatten(1, 2).flatten(2, 3), size)

    def frame_lengths(self, size: Size) -> list[int]:
        """The tokens of the global view and of the stitched grid, found by stitching a tensor with no data."""
        rows, cols = self.tile_grid(size)
        _, height, width = self.stitch(torch.empty(rows * cols, self.tokens_per_view(), 1, device="meta"), size).shape
        return [self.tokens_per_view(), height * (width + 1)]

    def images(self, modality: str, inputs: Inputs) -> Iterator[tuple[int, list[int]]]:
        """Each image's number of views and the lengths of its frames."""
        if inputs.get("image_sizes") is None:
            raise ValueError("frame_positions needs image_sizes or frame_ids beside images that are already encoded")
        for size in inputs["image_sizes"]:
            rows, cols = self.tile_grid(size)
            yield 1 + rows * cols, self.frame_lengths(size)

    def layout(self, modality: str, inputs: Inputs) -> Layout:
        views, frames, start = [], [], 0
        for count, lengths in self.images(modality, inputs):
            views += [start] * count
            for length in lengths:
                frames.append(start)
                start += length
        return Layout(views=views, frames=frames)

    def install_merger(self, base: PreTrainedModel) -> None:
        super().install_merger(base)
        override_by_keyword(base, "pack_image_features", _pack, self)

    def blank_image(self) -> dict[str, Tensor]:
        rows, cols = self.tile_grid(self.image_size())
        pixels = torch.ones(1 + rows * cols, 3, *self.image_size())
        return {"pixel_values": pixels, "image_sizes": torch.tensor([self.image_size()])}


def _pack(
    base: PreTrainedModel, stock: Callable[..., Any], family: LlavaNext, inputs: Inputs
) -> tuple[list[Tensor], Tensor]:
    """The stock method takes a tile's grid from the config, which does not know the merger."""
    if family.merger.window == (1, 1):
        return stock(**inputs)
    packed = []
    for views, size in zip(inputs["image_features"], inputs["image_sizes"], strict=True):
        tail = inputs["image_newline"].to(views)[None]
        if len(views) > 1:
            rows = family.stitch(views[1:], size).permute(1, 2, 0)
            tail = torch.cat((rows, tail.expand(len(rows), 1, -1)), dim=1).flatten(0, 1)
        packed.append(torch.cat((views[0], tail)))
    return packed, torch.tensor([len(image) for image in packed], device=packed[0].device)
