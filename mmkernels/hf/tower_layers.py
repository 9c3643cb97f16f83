"""Fused forwards for the attention, MLP and layer of a vision tower. Each calls the stock one for what it can't do."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmkernels.hf.overrides import has_stock_forward, override
from mmkernels.hf.scope import scope
from mmkernels.nn.plain import is_plain, is_unhooked, project_qkv
from mmkernels.ops.activation.op import bias_activation
from mmkernels.ops.add_norm.op import add_layer_norm
from mmkernels.ops.attention.op import prefix_attention, supports_head_dim
from mmkernels.ops.dense.op import linear
from mmkernels.ops.rope.op import apply_rope
from mmkernels.runtime import gemm

_ACTIVATIONS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
}


class AttentionParts(NamedTuple):
    qkv: tuple[str, ...]
    after: tuple[str, ...]  # the output projection and what follows it
    head_dim: int
    dropout: str  # the attribute that holds the rate


class LayerParts(NamedTuple):
    index: int  # type: ignore[assignment]
    norm1: str
    attention: str
    norm2: str
    is_stochastic: bool  # it has dropout or drop-path while training


def _first(module: nn.Module, *names: str) -> str:
    """Towers, and transformers releases, differ in little but these names. Empty if none is there."""
    return next((name for name in names if hasattr(module, name)), "")


def _key_mask(mask: Any) -> tuple[bool, Tensor | None]:
    """Whether `mask` only hides keys, and if so which it keeps."""
    if mask is None:
        return True, None
    if not isinstance(mask, Tensor):
        return False, None
    if mask.dim() == 2:
        return True, mask.bool()
    return mask.dtype == torch.bool and mask.shape[1:3] == (1, 1), mask[:, 0, 0]


def _needs_stock(attention: Any, parts: AttentionParts) -> bool:
    return scope.wants_attentions or (attention.training and getattr(attention, parts.dropout) > 0)


def _finish(attention: Any, parts: AttentionParts, heads: Tensor) -> Tensor:
    out = heads.transpose(1, 2).flatten(2)
    for name in parts.after:
        out = getattr(attention, name)(out)
    return out


def _attend(
    attention: Any, stock: Any, parts: AttentionParts, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any
) -> Any:
    keys_only, key_mask = _key_mask(attention_mask)
    if not keys_only or kwargs.get("is_causal") or _needs_stock(attention, parts):
        return stock(hidden_states, *([] if attention_mask is None else [attention_mask]), **kwargs)
    q, k, v = project_qkv(hidden_states, [getattr(attention, name) for name in parts.qkv])
    if hasattr(attention, "q_norm"):
        q, k = attention.q_norm(q), attention.k_norm(k)
    q, k, v = [
        rows.unflatten(2, (rows.shape[2] // parts.head_dim, parts.head_dim)).transpose(1, 2) for rows in (q, k, v)
    ]
    key_mask = None if key_mask is None else key_mask.expand(q.shape[0], -1)
    result = prefix_attention(q, k, v, key_mask=key_mask, return_prefix_scores=scope.prefix_scores is not None)
    if scope.prefix_scores is not None:
        scope.prefix_scores.append(result[1])
        result = result[0]
    return _finish(attention, parts, result), None


def _attend_packed(
    attention: Any,
    stock: Any,
    parts: AttentionParts,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: Any = None,
    **kwargs: Any,
) -> Tensor:
    """Qwen-VL: all images in one sequence, with a packed projection and 2D RoPE."""
    if _needs_stock(attention, parts):
        return stock(hidden_states, cu_seqlens=cu_seqlens, position_embeddings=position_embeddings, **kwargs)
    q, k, v = attention.qkv(hidden_states)[None].unflatten(2, (3, -1, parts.head_dim)).permute(2, 0, 3, 1, 4).unbind()
    cos, sin = [table[None] for table in position_embeddings]
    heads = prefix_attention(apply_rope(q, cos, sin), apply_rope(k, cos, sin), v, prefix=0, cu_seqlens=cu_seqlens)
    return _finish(attention, parts, heads)[0]


def _mlp(mlp: Any, stock: Any, names: tuple[str, str, str], hidden_state: Tensor) -> Tensor:
    first, activation, second = [getattr(mlp, name) for name in names]
    kind = _ACTIVATIONS.get(type(activation).__name__)
    if kind is None or not is_unhooked(activation):
        return stock(hidden_state)
    if is_plain(first):
        return second(bias_activation(linear(hidden_state, first.weight), first.bias, kind))
    return second(bias_activation(first(hidden_state), None, kind))


def embed_patches(convolution: Any, stock: Any, input: Tensor) -> Tensor:
    """A patch embedding as a matrix product. Without instructions for a 16-bit type, torch's convolution crawls."""
    weight = convolution.weight
    if not input.is_cpu or input.dtype in gemm.NATIVE_DTYPES or input.dim() != 4 or type(weight) is not nn.Parameter:
        return stock(input)
    height, width = convolution.kernel_size
    patches = input.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5).flatten(3)
    return linear(patches, weight.flatten(1), convolution.bias).permute(0, 3, 1, 2)


def is_patch_embedding(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and "forward" not in vars(module)
        and module.stride == module.kernel_size
        and module.padding in ("valid", (0, 0))
        and (module.dilation, module.groups) == ((1, 1), 1)
    )


def _layer_scale(layer: Any, branch: int, update: Tensor) -> Tensor:
    if hasattr(layer, f"layer_scale{branch}"):
        return getattr(layer, f"layer_scale{branch}")(update)
    factor = getattr(layer, f"lambda_{branch}", None)
    return update if factor is None else factor * update


def _layer(layer: Any, stock: Any, parts: LayerParts, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if scope.depth is not None and parts.index >= scope.depth:
        return hidden_states
    norm = getattr(layer, parts.norm2)
    # transformers does its checkpointing inside the stock forward.
    stock_only = layer.training and (parts.is_stochastic or layer.gradient_checkpointing)
    if stock_only or not is_plain(norm, nn.LayerNorm) or norm.weight.dtype != hidden_states.dtype:
        return stock(hidden_states, *args, **kwargs)
    update = getattr(layer, parts.attention)(getattr(layer, parts.norm1)(hidden_states), *args, **kwargs)
    update = _layer_scale(layer, 1, update[0] if isinstance(update, tuple) else update)
    hidden_states, normed = add_layer_norm(hidden_states, update, norm.weight, norm.bias, norm.eps)
    return hidden_states + _layer_scale(layer, 2, layer.mlp(normed))


def fuse_layer(layer: Any, index: int, head_dim: int) -> bool:
    """Returns whether the layer's attention is now fused."""
    name = _first(layer, "self_attn", "attention", "attn")
    if has_stock_forward(layer):
        rates = [
            module.p if isinstance(module, nn.Dropout) else getattr(module, "drop_prob", 0)
            for module in layer.modules()
        ]
        norm1 = _first(layer, "layer_norm1", "norm1", "layernorm_before")
        norm2 = _first(layer, "layer_norm2", "norm2", "layernorm_after")
        override(layer, "forward", _layer, LayerParts(index, norm1, name, norm2, any(rates)))

    mlp = layer.mlp
    names = (
        _first(mlp, "fc1", "linear_fc1"),
        _first(mlp, "activation_fn", "activation", "act_fn"),
        _first(mlp, "fc2", "linear_fc2"),
    )
    if all(names) and has_stock_forward(mlp):
        override(mlp, "forward", _mlp, names)

    attention = getattr(layer, name)
    attention = getattr(attention, "attention", attention)  # DINOv2 nests it in some releases
    if not has_stock_forward(attention) or not supports_head_dim(head_dim):
        return False
    qkv = tuple(
        _first(attention, f"{letter}_proj", word) for letter, word in (("q", "query"), ("k", "key"), ("v", "value"))
    )
    after = _first(attention, "out_proj", "o_proj", "projection_layer", "proj"), _first(attention, "projection_dropout")
    dropout = _first(attention, "attention_dropout", "dropout_prob", "dropout")
    parts = AttentionParts(qkv, tuple(filter(None, after)), head_dim, dropout)
    override(attention, "forward", _attend if all(qkv) else _attend_packed, parts)
    return True
