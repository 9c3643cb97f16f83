"""Pixtral's tower packs images of any size into one sequence. Its processor ends each row with a break token."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mmkernels.hf.families.base import Grid, Inputs
from mmkernels.hf.families.varying import VaryingGrids, required
from mmkernels.hf.processing.placeholders import PatchedForGrids


class PixtralProcessor(PatchedForGrids):
    def _count_merged(self, modality: str, size: Sequence[int], stock_count: int, options: dict[str, Any]) -> int:
        """Some releases of transformers count the break tokens too."""
        blank = self._process_blank(
            modality, size, {**options, "patch_size": self.patch_size * self.spatial_merge_size}
        )
        (grid,) = self._mmkernels.grids(modality, blank)
        rows, cols = self._mmkernels.merger.merged_grid(grid)
        return rows * (cols + stock_count // grid[0] - grid[1])


class LlavaWithPixtral(VaryingGrids):
    name = "LLaVA with Pixtral"
    processor_mixin = PixtralProcessor

    def cell_pixels(self) -> int:
        return self.config.vision_config.patch_size * getattr(self.config, "spatial_merge_size", 1)

    def grids(self, modality: str, inputs: Inputs) -> list[Grid]:
        sizes = torch.as_tensor(required(inputs, "image_sizes")) // self.cell_pixels()
        return [(rows, cols) for rows, cols in sizes.tolist()]

    def with_merged_grids(self, inputs: Inputs) -> dict[str, Any]:
        grids = [self.merger.merged_grid(grid) for grid in self.grids("image", inputs)]
        return {**inputs, "image_sizes": [[cells * self.cell_pixels() for cells in grid] for grid in grids]}

    def packed_lengths(self, tower_inputs: Inputs) -> list[int]:
        sizes = torch.as_tensor(required(tower_inputs, "image_sizes"))
        return (sizes // self.config.vision_config.patch_size).prod(1).tolist()

    def blank_image(self) -> dict[str, Tensor]:
        size = (2 * self.cell_pixels(),) * 2
        return {"pixel_values": torch.ones(1, 3, *size), "image_sizes": torch.tensor([size])}


class Mistral3(LlavaWithPixtral):
    """Its projector makes one token of each square of patches."""

    name = "Mistral 3"
    model_types: ClassVar[tuple[str, ...]] = ("mistral3",)

    def to_cells(self, projector: Any, features: Tensor, *others: Any) -> Tensor:
        side, grids = self.config.spatial_merge_size, self.grids("image", {"image_sizes": others[0]})
        images = features.split([rows * cols * side**2 for rows, cols in grids])
        squares = [image.view(rows, side, cols, -1) for image, (rows, cols) in zip(images, grids, strict=True)]
        return torch.cat([image.transpose(1, 2).flatten(2).flatten(0, 1) for image in squares])

    def project(self, projector: nn.Module, cells: Tensor) -> Tensor:
        """The cells, one below the other, are the patches of one tall image."""
        patches = cells.view(-1, cells.shape[1] // self.config.spatial_merge_size**2)
        return projector(patches, [(len(cells) * self.cell_pixels(), self.cell_pixels())])
