"""LFM2-VL pads each tile's patches to one length, and its projector begins with a pixel shuffle."""

from collections.abc import Sequence
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor, nn

from mmkernels.hf.families.base import Grid, Inputs
from mmkernels.hf.families.varying import VaryingGrids, required
from mmkernels.hf.processing.placeholders import Patched


class Lfm2Processor(Patched):
    """The stock methods count through these two, so there is nothing to shorten afterwards."""

    def _merge_runs(self, text: str, token: str) -> str:
        return text

    def _saved_per_view(self) -> int:
        return 0

    def _compute_tokens_per_tile(self, tile_size: int, encoder_patch_size: int, downsample_factor: int) -> int:
        return self._compute_tokens_for_image((tile_size, tile_size), encoder_patch_size, downsample_factor)

    def _compute_tokens_for_image(
        self, image_size: Sequence[int], encoder_patch_size: int, downsample_factor: int
    ) -> int:
        grid = [ceil(int(side) // encoder_patch_size / downsample_factor) for side in image_size]
        return prod(self._mmkernels.merger.merged_grid(grid))


class Lfm2VL(VaryingGrids):
    name = "LFM2-VL"
    model_types = ("lfm2_vl",)
    processor_mixin = Lfm2Processor
    global_view = -1

    def grids(self, modality: str, inputs: Inputs) -> list[Grid]:
        shapes = required(inputs, "spatial_shapes") // self.config.downsample_factor
        return [(rows, cols) for rows, cols in shapes.tolist()]

    def to_cells(self, projector: Any, features: Tensor, *others: Any) -> Tensor:
        return projector.pixel_unshuffle(features)

    def project(self, projector: nn.Module, cells: Tensor) -> Tensor:
        side = self.config.downsample_factor
        return projector(cells.unflatten(1, (side, side, -1))).flatten(0, 2)

    def blank_image(self) -> dict[str, Tensor]:
        side, patch = self.config.downsample_factor, self.config.vision_config.patch_size
        return {
            "pixel_values": torch.ones(1, side * side, 3 * patch**2),
            "spatial_shapes": torch.tensor([[side, side]]),
            "pixel_attention_mask": torch.ones(1, side * side, dtype=torch.int32),
        }
