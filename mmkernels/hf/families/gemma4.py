"""Gemma 4 pads each view's patches to one length, and its tower ends with a pool, which the merger follows."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from mmkernels.hf.families.base import Family, Grid, Inputs
from mmkernels.hf.families.varying import VaryingGrids, required


class Gemma4(VaryingGrids):
    name = "Gemma 4"
    model_types = ("gemma4",)
    projector_path = "embed_vision"
    inputs: ClassVar[dict[str, str]] = {"image": "pixel_values", "video": "pixel_values_videos"}

    @classmethod
    def variant(cls, config: PreTrainedConfig) -> type[Family] | None:
        return None if config.vision_config is None else cls

    def logits(self, model: PreTrainedModel, states: Tensor) -> Tensor:
        logits, cap = super().logits(model, states), self.config.get_text_config().final_logit_softcapping
        return logits if cap is None else (logits / cap).tanh() * cap

    def grids(self, modality: str, inputs: Inputs) -> list[Grid]:
        corners = torch.as_tensor(required(inputs, f"{modality}_position_ids")).amax(-2).reshape(-1, 2)
        return [
            (rows, cols) for cols, rows in ((corners + 1) // self.config.vision_config.pooling_kernel_size).tolist()
        ]

    def with_merged_grids(self, inputs: Inputs) -> dict[str, Any]:
        if "image_position_ids" in inputs:
            return {**inputs, "num_soft_tokens_per_image": self.view_lengths("image", inputs)}
        lengths = torch.tensor(self.view_lengths("video", inputs))
        frames = inputs.get("num_frames_per_video")  # transformers 5.17 gives every video as many
        frames = inputs["video_position_ids"].shape[1] if frames is None else [int(count) for count in frames]
        return {**inputs, "num_soft_tokens_per_video": [int(video[0]) for video in lengths.split(frames)]}

    def blank_image(self) -> dict[str, Tensor]:
        side, patch = self.config.vision_config.pooling_kernel_size, self.config.vision_config.patch_size
        positions = torch.cartesian_prod(torch.arange(side), torch.arange(side))
        return {"pixel_values": torch.ones(1, side * side, 3 * patch**2), "image_position_ids": positions[None]}
