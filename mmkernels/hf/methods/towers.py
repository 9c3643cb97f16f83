"""The supported vision towers, and how a prompt token enters each."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmkernels.hf.core.overrides import override, override_by_keyword
from mmkernels.hf.core.parts import model_type
from mmkernels.hf.core.state import call_with_prefix, scope
from mmkernels.ops.inject.op import inject_prefix


class Tower(NamedTuple):
    name: str
    layers: str
    cls: str | None = None  # the CLS parameter of `embeddings`
    keys_only: bool = False  # its mask is always made from a mask of patches


TOWERS = {
    "clip_vision_model": Tower("CLIP", "encoder.layers", "class_embedding"),
    "siglip_vision_model": Tower("SigLIP", "encoder.layers"),
    "idefics3_vision": Tower("SigLIP", "encoder.layers", keys_only=True),
    "smolvlm_vision": Tower("SigLIP", "encoder.layers", keys_only=True),
    "dinov2": Tower("DINOv2", "encoder.layer", "cls_token"),
    "dinov2_with_registers": Tower("DINOv2 with registers", "encoder.layer", "cls_token"),
    "vit": Tower("ViT", "layers", "cls_token"),
    "internvl_vision": Tower("InternViT", "encoder.layer", "cls_token"),
    "qwen2_5_vl_vision": Tower("Qwen2.5-VL", "blocks"),
    "qwen3_vl_vision": Tower("Qwen3-VL", "blocks"),
}


def is_tower(module: nn.Module) -> bool:
    kind = TOWERS.get(model_type(getattr(module, "config", None)))
    return kind is not None and hasattr(module, kind.layers.split(".")[0])


def describe(tower: Any) -> Tower:
    return TOWERS[model_type(tower.config)]


def initial_prefix(tower: Any) -> Tensor:
    """What a new prompt token starts as: the CLS, or in a tower without one, the mean position embedding."""
    name = describe(tower).cls
    owner = tower.embeddings.position_embedding if name is None else tower.embeddings
    weight = getattr(owner, name or "weight")
    if weight.is_meta and hasattr(owner, "_hf_hook"):
        from accelerate.utils import align_module_device  # which has offloaded it

        with align_module_device(owner):
            weight = getattr(owner, name or "weight").clone()
    return weight.mean(0) if name is None else weight


def install_prompt_token(tower: Any) -> None:
    kind = describe(tower)
    override(tower, "forward", _run_tower, kind.cls is None)
    if kind.cls is None:
        override_by_keyword(tower.encoder, "forward", _run_encoder, kind.keys_only)
    else:
        override(tower.embeddings, "forward", _embed_with_prompt, kind.cls)


def _run_tower(tower: Any, stock: Any, adds_token: bool, /, *args: Any, **kwargs: Any) -> Any:
    if scope.prefix_for is None:
        raise ValueError(
            "with prompt_cls the tower needs the prompt, so images can't be encoded alone; "
            "pass pixel_values with input_ids to the model or to generate()"
        )
    pixels = args[0] if args else kwargs["pixel_values"]
    output = call_with_prefix(scope.prefix_for(pixels.shape[0]), stock, *args, **kwargs)
    if adds_token and getattr(output, "hidden_states", None):
        output.hidden_states = tuple(None if state is None else state[:, 1:] for state in output.hidden_states)
    return output


def _embed_with_prompt(
    embeddings: Any,
    stock: Any,
    cls_name: str,
    pixel_values: Tensor,
    bool_masked_pos: Any = None,
    interpolate_pos_encoding: bool | None = None,
) -> Tensor:
    if bool_masked_pos is not None:
        raise ValueError("bool_masked_pos is not supported together with prompt_cls")
    cls = getattr(embeddings, cls_name)
    pixel_values = pixel_values.to(cls.dtype)
    if hasattr(embeddings, "patch_embedding"):  # CLIP
        patches = embeddings.patch_embedding(pixel_values).flatten(2).transpose(1, 2)
        position = embeddings.position_embedding(embeddings.position_ids)
    else:
        patches, position = embeddings.patch_embeddings(pixel_values), embeddings.position_embeddings
    shape_of_tokens = patches.new_empty(()).expand(1, 1 + patches.shape[1], patches.shape[2])
    if position is None:
        position = torch.zeros_like(shape_of_tokens)
    elif interpolate_pos_encoding is not False:
        position = embeddings.interpolate_pos_encoding(shape_of_tokens, *pixel_values.shape[2:])
    # The empty sum gives the replaced CLS a zero gradient, which DDP needs.
    prefix = scope.prefix.to(cls) + cls[:0].sum()
    tokens = inject_prefix(patches, prefix, position, registers=getattr(embeddings, "register_tokens", None))
    return embeddings.dropout(tokens) if hasattr(embeddings, "dropout") else tokens


def _run_encoder(encoder: Any, stock: Any, keys_only: bool, inputs: dict[str, Any]) -> Any:
    """In a tower without a CLS, carries the prompt as one more token."""
    inputs, mask, tokens = {**inputs}, inputs.get("attention_mask"), inputs["inputs_embeds"]
    if isinstance(mask, Tensor) and mask.dim() == 4 and keys_only:
        mask = mask[:, :, :1]
    inputs["inputs_embeds"] = torch.cat((scope.prefix.to(tokens)[:, None], tokens), dim=1)
    if mask is not None:
        if not isinstance(mask, Tensor) or (mask.dim() == 4 and mask.shape[2] != 1):
            raise ValueError("with prompt_cls this tower's mask may only hide patches; use sdpa or flash attention")
        inputs["attention_mask"] = nn.functional.pad(mask, (1, 0), value=not mask.is_floating_point())
    output = stock(**inputs)
    output.last_hidden_state = output.last_hidden_state[:, 1:]
    return output
