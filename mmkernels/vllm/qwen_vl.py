"""As in transformers, the tower sees each image's own grid, and everything else in vLLM sees the merged one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.models import qwen2_5_vl, qwen3_vl
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, MultiModalKwargsItems
from vllm.multimodal.parse import ImageSize
from vllm.multimodal.processing import PromptUpdate
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from mmkernels.hf.core.overrides import override
from mmkernels.hf.families.qwen_vl import Qwen2VL
from mmkernels.hf.methods.prompt_tokens import PromptTokens, Slots
from mmkernels.vllm.model import WithFamily, WithMethods
from mmkernels.vllm.prompts import PROMPT_IDS, WithPrompts

_MAX_ASPECT_RATIO = 200  # the image processor refuses more


def _with_merged_grid(family: Qwen2VL, modality: str, item: MultiModalKwargsItem) -> MultiModalKwargsItem:
    key = f"{modality}_grid_thw"
    (grid,) = family.with_merged_grids({key: item[key].data[None]})[key]
    return MultiModalKwargsItem({**item, key: replace(item[key], data=grid)})


class _Info(WithFamily):
    family: Qwen2VL

    def _cells(self, size: ImageSize) -> tuple[int, int]:
        tower = self.family.config.vision_config
        side = tower.patch_size * tower.spatial_merge_size
        return size.height // side, size.width // side

    def _get_vision_info(self, **kwargs: Any) -> tuple[ImageSize, int]:
        size, tokens = super()._get_vision_info(**kwargs)
        rows, cols = self._cells(size)
        merged_rows, merged_cols = self.family.merger.merged_grid((rows, cols))
        return size, tokens // (rows * cols) * merged_rows * merged_cols

    def get_max_image_tokens(self) -> int:
        """Partial windows count whole, so the largest image need not be the one with the most tokens."""
        rows, cols = self._cells(self.get_image_size_with_most_features())
        cells, merged_grid = rows * cols, self.family.merger.merged_grid
        grids = [merged_grid((rows, min(cells // rows, rows * _MAX_ASPECT_RATIO))) for rows in range(1, cells + 1)]
        return max(rows * cols for rows, cols in grids)


class _Processor(WithPrompts):
    def _get_prompt_updates(
        self, mm_items: Any, hf_processor_mm_kwargs: Mapping[str, object], out_mm_kwargs: MultiModalKwargsItems
    ) -> Sequence[PromptUpdate]:
        merged = {
            modality: [_with_merged_grid(self.info.family, modality, item) for item in items]
            for modality, items in out_mm_kwargs.items()
        }
        return super()._get_prompt_updates(mm_items, hf_processor_mm_kwargs, MultiModalKwargsItems(merged))


class _Model(WithMethods):
    """The tower's projectors pass their input through, without prompt tokens, and are applied after pooling."""

    family: Qwen2VL
    decoder_path = "language_model.model"

    def change_tower(self) -> None:
        options, self.projectors = self.family.options, []
        self.tokens: PromptTokens | None = None  # the prompt tokens of the frames that the tower is encoding
        if options.merge_window != (1, 1) or options.prompt_cls:
            for projector in (self.visual.merger, *getattr(self.visual, "deepstack_merger_list", ())):
                self.projectors.append(projector.forward)
                override(projector, "forward", _pass_cells, self)
        if options.prompt_cls:
            if self.visual.attn_backend == AttentionBackendEnum.FLASHINFER:
                raise ValueError(
                    "prompt_cls can't add its token under FlashInfer; choose another --mm-encoder-attn-backend"
                )
            for block in self.visual.blocks:
                override(block, "forward", _run_block, self)

    def embed_multimodal(self, **kwargs: Any) -> Any:
        """vLLM encodes one modality at a time."""
        if (texts := kwargs.pop(PROMPT_IDS, None)) is not None:
            grid_thw = kwargs["image_grid_thw" if "image_grid_thw" in kwargs else "video_grid_thw"]
            items = zip(self.prompt_tokens(texts), grid_thw[:, 0].tolist(), strict=True)
            prefix = torch.cat([token.expand(frames, -1) for token, frames in items])
            self.tokens = PromptTokens(
                prefix, Slots.before(self.family.packed_lengths({"grid_thw": grid_thw}), prefix.device)
            )
        return super().embed_multimodal(**kwargs)

    def _process_image_input(self, image_input: Mapping[str, Any]) -> tuple[Tensor, ...]:
        return self._project(super()._process_image_input(image_input), "image", image_input["image_grid_thw"])

    def _process_video_input(self, video_input: Mapping[str, Any]) -> tuple[Tensor, ...]:
        return self._project(super()._process_video_input(video_input), "video", video_input["video_grid_thw"])

    def _project(self, cells: tuple[Tensor, ...], modality: str, grid_thw: Tensor) -> tuple[Tensor, ...]:
        """`cells` has one tensor for each item, with every projector's input side by side."""
        if not self.projectors:
            return cells
        tower, key = self.family.config.vision_config, f"{modality}_grid_thw"
        pooled = self.family.merger(torch.cat(cells), self.family.grids(modality, {key: grid_thw}))
        pairs = zip(self.projectors, pooled.chunk(len(self.projectors), dim=1), strict=True)
        features = torch.cat([project(part.contiguous().view(-1, 1, tower.hidden_size)) for project, part in pairs], 1)
        merged = self.family.with_merged_grids({key: grid_thw})[key]
        return features.split((merged.prod(1) // tower.spatial_merge_size**2).tolist())

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[MultiModalFeatureSpec]
    ) -> tuple[Tensor, int]:
        merged = [replace(item, data=_with_merged_grid(self.family, item.modality, item.data)) for item in mm_features]
        return super().get_mrope_input_positions(input_tokens, merged)


def _pass_cells(
    projector: qwen3_vl.Qwen3_VisionPatchMerger, stock: Callable[[Tensor], Tensor], model: _Model, x: Tensor
) -> Tensor:
    return (x if model.tokens is None else model.tokens.strip(x[:, 0])).reshape(-1, projector.hidden_size)


def _run_block(block: nn.Module, stock: Callable[..., Tensor], model: _Model, x: Tensor, **kwargs: Any) -> Tensor:
    """`x` is [patches, 1, width]."""
    tokens = model.tokens
    assert tokens is not None  # embed_multimodal has set them
    if block is model.visual.blocks[0]:
        x = tokens.insert(x[:, 0])[:, None]
    rotary = {name: tokens.widen(kwargs[name], 0) for name in ("rotary_pos_emb_cos", "rotary_pos_emb_sin")}
    return stock(x, **{name: tokens.adapt(name, value) for name, value in kwargs.items()} | rotary)


class Qwen25Info(_Info, qwen2_5_vl.Qwen2_5_VLProcessingInfo):
    pass


class Qwen25Processor(_Processor, qwen2_5_vl.Qwen2_5_VLMultiModalProcessor):
    pass


@MULTIMODAL_REGISTRY.register_processor(
    Qwen25Processor, info=Qwen25Info, dummy_inputs=qwen2_5_vl.Qwen2_5_VLDummyInputsBuilder
)
class Qwen25VL(_Model, qwen2_5_vl.Qwen2_5_VLForConditionalGeneration):
    pass


class Qwen3Info(_Info, qwen3_vl.Qwen3VLProcessingInfo):
    pass


class Qwen3Processor(_Processor, qwen3_vl.Qwen3VLMultiModalProcessor):
    pass


@MULTIMODAL_REGISTRY.register_processor(Qwen3Processor, info=Qwen3Info, dummy_inputs=qwen3_vl.Qwen3VLDummyInputsBuilder)
class Qwen3VL(_Model, qwen3_vl.Qwen3VLForConditionalGeneration):
    pass
