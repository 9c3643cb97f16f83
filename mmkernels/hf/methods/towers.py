"""The supported vision towers, and how a prompt token enters each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmkernels.hf.core.overrides import override, override_by_keyword
from mmkernels.hf.core.parts import model_type
from mmkernels.hf.core.state import call_with, scope
from mmkernels.hf.speed.replay import Replayer, may_replay
from mmkernels.hf.speed.tower_layers import embed_patches, fuse_layer, is_patch_embedding, plan_handover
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


def fuse_tower(tower: Any, prompt_cls: bool) -> tuple[int, int]:
    """Returns how many layers have fused attention, and how many there are."""
    kind, config = describe(tower), tower.config
    layers = tower.get_submodule(kind.layers)
    heads = config.num_heads if hasattr(config, "num_heads") else config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    fused = sum(fuse_layer(layer, index, head_dim) for index, layer in enumerate(layers))
    for convolution in filter(is_patch_embedding, tower.modules()):
        override(convolution, "forward", embed_patches)
    adds_token = prompt_cls and kind.cls is None
    override(tower, "forward", _run_tower, kind, len(layers), adds_token, Replayer())
    if prompt_cls and kind.cls is not None:
        override(tower.embeddings, "forward", _embed_with_prompt, kind.cls)
    if adds_token or kind.keys_only:
        override_by_keyword(tower.encoder, "forward", _run_encoder, adds_token, Replayer())
    return fused, len(layers)


def _run_tower(
    tower: Any, stock: Any, kind: Tower, count: int, adds_token: bool, replayer: Replayer, /, *args: Any, **kwargs: Any
) -> Any:
    wanted = scope.feature_layers
    depth = count if wanted is None else max([index % (count + 1) for index in wanted])
    attentions = bool(kwargs.get("output_attentions", tower.config.output_attentions))
    values = {"depth": depth if depth < count else None, "keys_only": kind.keys_only, "wants_attentions": attentions}
    if wanted is not None and kwargs.get("output_hidden_states") is True:
        kwargs = {**kwargs, "output_hidden_states": _selection(wanted, count)}
    pixels, layers = args[0] if args else kwargs.get("pixel_values"), tower.get_submodule(kind.layers)
    handover = {"handover": plan_handover(tower.get_submodule(kind.layers.rpartition(".")[0]), list(layers)[:depth])}
    # A mask of patches makes transformers read values back, which a graph can't hold.
    if may_replay(pixels) and not kind.keys_only and kind.layers != "blocks" and kwargs.get("attention_mask") is None:
        output = call_with(handover, _replay, replayer, tower, stock, values, pixels, args, kwargs)
    else:
        output = call_with({**values, **handover}, stock, *args, **kwargs)
    if wanted is not None and len(output.hidden_states or ()) == count:  # see _selection
        output.hidden_states = (None, *output.hidden_states)
    if depth < count:  # what the skipped layers would have given must not pass for real
        output.last_hidden_state = output.pooler_output = None
        output.hidden_states = tuple(state if i <= depth else None for i, state in enumerate(output.hidden_states))
    if adds_token and getattr(output, "hidden_states", None):
        output.hidden_states = tuple(None if state is None else state[:, 1:] for state in output.hidden_states)
    return output


def _selection(wanted: Sequence[int], count: int) -> list[int] | bool:
    """The hidden states to keep. Given a list, transformers 5.17 leaves the embeddings out and counts from the first
    layer's output, while later releases count from the embeddings. This list serves both."""
    states = [index % (count + 1) for index in wanted]
    return 0 in states or sorted({index - shift for index in states for shift in (0, 1)})


def _replay(replayer: Replayer, module: Any, stock: Any, values: dict[str, Any], x: Any, args: Any, kwargs: Any) -> Any:
    def run(prefix: Tensor | None, args: Any, kwargs: Any) -> Any:
        return call_with({**values, "prefix": None if prefix is None else lambda _: prefix}, stock, *args, **kwargs)

    prefix, config = None if scope.prefix is None else scope.prefix(x.shape[0]), module.config
    if scope.prefix_scores is not None:
        return run(prefix, args, kwargs)
    settings = values, config.output_hidden_states, config.return_dict, config._attn_implementation
    return replayer(module, x.device, settings, run, prefix, args, kwargs)


def _prefix_rows(views: int) -> Tensor:
    if scope.prefix is None:
        raise ValueError(
            "with prompt_cls the tower needs the prompt, so images can't be encoded alone; "
            "pass pixel_values with input_ids to the model or to generate()"
        )
    return scope.prefix(views)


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
    prefix = _prefix_rows(patches.shape[0]).to(cls) + cls[:0].sum()
    tokens = inject_prefix(patches, prefix, position, registers=getattr(embeddings, "register_tokens", None))
    return embeddings.dropout(tokens) if hasattr(embeddings, "dropout") else tokens


def _run_encoder(encoder: Any, stock: Any, adds_token: bool, replayer: Replayer, inputs: dict[str, Any]) -> Any:
    """Shrinks an S x S mask of keys to one row, and in a tower without a CLS carries the prompt as one more token."""
    inputs, mask = {**inputs}, inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 4 and scope.keys_only:
        inputs["attention_mask"] = mask = mask[:, :, :1]
    tokens = inputs["inputs_embeds"]
    if adds_token:
        inputs["inputs_embeds"] = torch.cat((_prefix_rows(tokens.shape[0]).to(tokens)[:, None], tokens), dim=1)
    if adds_token and mask is not None:
        if not isinstance(mask, Tensor) or (mask.dim() == 4 and mask.shape[2] != 1):
            raise ValueError("with prompt_cls this tower's mask may only hide patches; use sdpa or flash attention")
        inputs["attention_mask"] = nn.functional.pad(mask, (1, 0), value=not mask.is_floating_point())
    # Such a tower can't be replayed whole, but its layers can, unless hooks are collecting their outputs.
    if scope.keys_only and may_replay(tokens) and not encoder.layers[0]._forward_hooks and not scope.wants_attentions:
        output = _replay(replayer, encoder, stock, {}, tokens, (), inputs)
    else:
        output = stock(**inputs)
    if adds_token:
        output.last_hidden_state = output.last_hidden_state[:, 1:]
    return output
