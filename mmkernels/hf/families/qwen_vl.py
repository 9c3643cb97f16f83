"""Qwen-VL and GLM-4V pack images of any size into one sequence, and their projectors sit inside the tower."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mmkernels.hf.core.overrides import override_by_keyword
from mmkernels.hf.families.base import Grid, Inputs
from mmkernels.hf.families.varying import VaryingGrids, required


class Qwen2VL(VaryingGrids):
    name = "Qwen2-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl",)
    projector_path = "visual.merger"
    inputs: ClassVar[dict[str, str]] = {"image": "pixel_values", "video": "pixel_values_videos"}
    unsupported: ClassVar[dict[str, str]] = {"frame_positions": "it has 3D positions of its own"}

    def grids(self, modality: str, inputs: Inputs) -> list[Grid]:
        side, sizes = self.config.vision_config.spatial_merge_size, required(inputs, f"{modality}_grid_thw").tolist()
        return [(height // side, width // side) for frames, height, width in sizes for _ in range(frames)]

    def with_merged_grids(self, inputs: Inputs) -> dict[str, Any]:
        side, merged = self.config.vision_config.spatial_merge_size, dict(inputs)
        for key in ("image_grid_thw", "video_grid_thw"):
            if inputs.get(key) is not None and self.merger.window != (1, 1):
                frames, height, width = torch.as_tensor(inputs[key]).unbind(1)
                rows, cols = self.merger.merged_grid((height // side, width // side))
                merged[key] = torch.stack((frames, rows * side, cols * side), dim=1)
        return merged

    def to_cells(self, projector: Any, features: Tensor, *others: Any) -> Tensor:
        return features.view(-1, projector.hidden_size)

    def project(self, projector: nn.Module, cells: Tensor) -> Tensor:
        return projector(cells.view(-1, cells.shape[1] // self.config.vision_config.spatial_merge_size**2))

    def install_merger(self, base: PreTrainedModel) -> None:
        super().install_merger(base)
        override_by_keyword(base, "get_rope_index", _merged_positions, self)

    def packed_lengths(self, tower_inputs: Inputs) -> list[int]:
        return [height * width for frames, height, width in tower_inputs["grid_thw"].tolist() for _ in range(frames)]

    def prompt_arguments(self, positions: Tensor) -> dict[str, Any]:
        return {"position_ids": positions.expand(4, -1, -1)}  # the first of four tells packed texts apart

    def blank_image(self) -> dict[str, Tensor]:
        tower = self.config.vision_config
        side, values = tower.spatial_merge_size, 3 * tower.temporal_patch_size * tower.patch_size**2
        return {"pixel_values": torch.ones(side * side, values), "image_grid_thw": torch.tensor([[1, side, side]])}


class Qwen25VL(Qwen2VL):
    name = "Qwen2.5-VL"
    model_types = ("qwen2_5_vl",)


class Qwen3VL(Qwen2VL):
    name = "Qwen3-VL"
    model_types = ("qwen3_vl", "qwen3_vl_moe")

    def projector_paths(self, base: PreTrainedModel) -> list[str]:
        count = len(self.config.vision_config.deepstack_visual_indexes)
        return [self.projector_path, *[f"visual.deepstack_merger_list.{index}" for index in range(count)]]


class Qwen35(Qwen2VL):
    name = "Qwen3.5"
    model_types = ("qwen3_5", "qwen3_5_moe")


class Glm4V(Qwen2VL):
    """A convolution has made the cells before the projector, and a video's placeholders are image tokens."""

    name = "GLM-4V"
    model_types = ("glm4v", "glm4v_moe")

    def token_id(self, modality: str) -> int:
        return self.config.image_token_id

    def to_cells(self, projector: Any, features: Tensor, *others: Any) -> Tensor:
        return features

    def project(self, projector: nn.Module, cells: Tensor) -> Tensor:
        return projector(cells)


def _merged_positions(base: PreTrainedModel, stock: Callable[..., Any], family: Qwen2VL, inputs: Inputs) -> Any:
    return stock(**family.with_merged_grids(inputs))
