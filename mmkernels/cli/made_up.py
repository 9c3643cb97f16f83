"""Inputs of the right shapes for a model that has no processor: noise for images, and random tokens for text."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import mmkernels
from mmkernels.cli import common

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from mmkernels.hf.options import Options

_GRID_SIDE = 32  # patches, for the towers that take any size


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _options(model: "PreTrainedModel") -> "Options":
    from mmkernels.hf.core.state import options_of
    from mmkernels.hf.options import Options

    return options_of(model) or Options()


def takes_images(model: "PreTrainedModel") -> bool:
    return not {"pixel_values", "grid_thw"}.isdisjoint(_parameters(model.forward))


def words(config: "PreTrainedConfig", batch: int, length: int) -> Tensor:
    """Random tokens, the same at each call, and none that the config gives a meaning."""
    text = config.get_text_config()
    settings = {**text.to_dict(), **config.to_dict()}
    special = [value for name, value in settings.items() if name.endswith(("_token_id", "_token_index"))]
    ordinary = torch.tensor([token for token in range(min(text.vocab_size, 2000)) if token not in special])
    return ordinary[torch.randint(len(ordinary), (batch, length), generator=torch.Generator().manual_seed(length))]


def inputs(model: "PreTrainedModel", batch: int, images: int, text_tokens: int) -> dict[str, Tensor]:
    """`images` and `text_tokens` are for each sample."""
    config, accepted = model.config, _parameters(model.forward)
    found = _image_inputs(model, batch, images) if images else {}
    if "input_ids" not in accepted:
        if not found:
            raise ValueError(f"{type(model).__name__} takes neither text nor images")
        return found
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 2 * text_tokens
    ids = words(config, batch, min(text_tokens, limit // 2))  # the other half is room for an answer
    if found and (placeholder := getattr(config, "image_token_id", None)) is not None:
        one_image = [placeholder] * (_visual_tokens(model, found) // (batch * images))
        if (start := getattr(config, "vision_start_token_id", None)) is not None:
            one_image.insert(0, start)
        ids = torch.cat((ids[:, :1], torch.tensor(one_image * images).expand(batch, -1), ids[:, 1:]), 1)
        for name in {"mm_token_type_ids", "token_type_ids"} & set(accepted):
            found[name] = (ids == placeholder).long().to(model.device)
        if _options(model).prompt_cls:
            found["prompt_mask"] = torch.ones(ids.shape, dtype=torch.bool).to(model.device)
    return found | {"input_ids": ids.to(model.device), "attention_mask": torch.ones(ids.shape).long().to(model.device)}


def _image_inputs(model: "PreTrainedModel", batch: int, images: int) -> dict[str, Tensor]:
    config, accepted, count = model.config, _parameters(model.forward), batch * images
    tower = getattr(config, "vision_config", config)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.device, model.dtype)

    if "image_grid_thw" in accepted or "grid_thw" in accepted:
        patches = noise(count * _GRID_SIDE**2, 3 * getattr(tower, "temporal_patch_size", 1) * tower.patch_size**2)
        grids = torch.tensor([[1, _GRID_SIDE, _GRID_SIDE]] * count, device=model.device)
        if "grid_thw" in accepted:
            return {next(iter(accepted)): patches, "grid_thw": grids}
        return {"pixel_values": patches, "image_grid_thw": grids}

    side = getattr(tower, "image_size", 224)  # convolutional towers take any size, and name none
    size = (side, side) if isinstance(side, int) else tuple(side)
    shape, sizes = (getattr(tower, "num_channels", 3), *size), torch.tensor([size] * count, device=model.device)
    if pinpoints := getattr(config, "image_grid_pinpoints", None):
        from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

        views = image_size_to_num_patches(size, pinpoints, size[0])
        return {"pixel_values": noise(count, views, *shape), "image_sizes": sizes}
    if "pixel_attention_mask" in accepted and model.can_generate():
        return {"pixel_values": noise(batch, images, *shape)}
    return {"pixel_values": noise(count, *shape)} | ({"image_sizes": sizes} if tower.model_type == "pixtral" else {})


@torch.no_grad()
def _visual_tokens(model: "PreTrainedModel", image_inputs: dict[str, Tensor]) -> int:
    """How many placeholders these images need, by asking the model for their features."""
    if (options := _options(model)).prompt_cls:  # its tower can't run alone, and the count is the same
        mmkernels.unpatch(model := common.twin(model), discard_weights=True)
        mmkernels.patch(model, merge_window=options.merge_window, kernels=())
    if not hasattr(model.base_model, "get_image_features"):
        raise ValueError(f"can't make up an input for {type(model).__name__}; put its processor beside its config")
    features = model.base_model.get_image_features(**image_inputs)
    features = getattr(features, "pooler_output", features)
    return sum(part.numel() // part.shape[-1] for part in ([features] if isinstance(features, Tensor) else features))
