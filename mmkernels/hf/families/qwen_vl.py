"""Qwen-VL packs images of any size into one sequence, and its projector sits inside the tower.

With a window, the tower's projectors pass their input through, and are applied after pooling. Everything outside the
tower, from placeholder counts to 3D positions, sees each image as if it had the merged grid.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from mmkernels.hf.core.overrides import override, override_by_keyword
from mmkernels.hf.core.state import call_with, scope
from mmkernels.hf.families.base import Family
from mmkernels.hf.processing.placeholders import Patched

_GRIDS = ("image_grid_thw", "video_grid_thw")


class QwenProcessor(Patched):
    def _replace(self, modality: str, inputs: Any, *args: Any, **kwargs: Any) -> str:
        merged = self._mmkernels.with_merged_grids(dict(inputs))
        return getattr(self.stock_class, f"replace_{modality}_token")(self, merged, *args, **kwargs)

    def replace_image_token(self, image_inputs: Any, *args: Any, **kwargs: Any) -> str:
        return self._replace("image", image_inputs, *args, **kwargs)

    def replace_video_token(self, video_inputs: Any, *args: Any, **kwargs: Any) -> str:
        return self._replace("video", video_inputs, *args, **kwargs)

    def _get_num_multimodal_tokens(self, image_sizes: Any = None, video_sizes: Any = None, **kwargs: Any) -> Any:
        """The stock method gives no grids, so they come from running the processors on blank inputs."""
        counts = self.stock_class._get_num_multimodal_tokens(self, image_sizes, video_sizes, **kwargs)  # type: ignore[attr-defined]
        for modality, sizes in (("image", image_sizes), ("video", video_sizes)):
            if sizes is not None and self._mmkernels.merger.window != (1, 1):
                blanks = [torch.zeros(*size[:-2], 3, *size[-2:], dtype=torch.uint8) for size in sizes]
                part = getattr(self, f"{modality}_processor")
                grids = self._mmkernels.with_merged_grids(dict(part(blanks, **kwargs)))[f"{modality}_grid_thw"]
                setattr(counts, f"num_{modality}_tokens", (grids.prod(1) // part.merge_size**2).tolist())
        return counts


class Qwen25VL(Family):
    name = "Qwen2.5-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_vl",)
    tower_path = "visual"
    inputs: ClassVar[dict[str, str]] = {"image": "pixel_values", "video": "pixel_values_videos"}
    unsupported: ClassVar[dict[str, str]] = {
        "frame_positions": "it has 3D positions of its own",
        "prompt_cls": "its tower packs images and windows into one sequence, with no place for a prefix token",
    }
    processor_mixin = QwenProcessor

    def with_merged_grids(self, inputs: dict[str, Any]) -> dict[str, Any]:
        side, merged = self.config.vision_config.spatial_merge_size, dict(inputs)
        for key in _GRIDS:
            if inputs.get(key) is not None and self.merger.window != (1, 1):
                frames, height, width = torch.as_tensor(inputs[key]).unbind(1)
                rows, cols = self.merger.merged_grid((height // side, width // side))
                merged[key] = torch.stack((frames, rows * side, cols * side), dim=1)
        return merged

    def install_merger(self, base: Any) -> None:
        for modality in self.inputs:
            override_by_keyword(base, f"get_{modality}_features", _encode, self, f"{modality}_grid_thw")
        override_by_keyword(base, "get_rope_index", _rope_index, self)
        override_by_keyword(base.visual, "forward", _run_tower, self)
        for projector in _projectors(base.visual):
            override(projector, "forward", _project)

    def blank_image(self) -> dict[str, Tensor]:
        tower = self.config.vision_config
        side, values = tower.spatial_merge_size, 3 * tower.temporal_patch_size * tower.patch_size**2
        return {"pixel_values": torch.ones(side * side, values), "image_grid_thw": torch.tensor([[1, side, side]])}


class Qwen3VL(Qwen25VL):
    name = "Qwen3-VL"
    model_types = ("qwen3_vl",)


def _projectors(tower: Any) -> list[Any]:
    return [tower.merger, *getattr(tower, "deepstack_merger_list", ())]


def _rope_index(base: Any, stock: Any, family: Qwen25VL, inputs: dict[str, Any]) -> Any:
    return stock(**family.with_merged_grids(inputs))


def _encode(base: Any, stock: Any, family: Qwen25VL, key: str, inputs: dict[str, Any]) -> Any:
    if family.merger.window == (1, 1) or scope.grids is not None:  # Qwen3-VL encodes video through its image method
        return stock(**inputs)
    return call_with({"grids": inputs[key]}, stock, **family.with_merged_grids(inputs))


def _project(projector: Any, stock: Any, x: Tensor) -> Tensor:
    return stock(x) if scope.grids is None else x.view(-1, projector.hidden_size)


def _run_tower(tower: Any, stock: Any, family: Qwen25VL, inputs: dict[str, Any]) -> Any:
    if scope.grids is None:
        return stock(**inputs)
    output, side = stock(**{**inputs, "grid_thw": scope.grids}), tower.spatial_merge_size
    grids = [(height // side, width // side) for frames, height, width in scope.grids.tolist() for _ in range(frames)]
    cells = [output.pooler_output, *(output.get("deepstack_features") or ())]
    projected = [
        call_with({"grids": None}, projector, family.merger(part, grids).view(-1, tower.config.hidden_size))
        for projector, part in zip(_projectors(tower), cells, strict=True)
    ]
    output.pooler_output = projected[0]
    if len(projected) > 1:
        output.deepstack_features = projected[1:]
    return output
