"""Fused forwards for the attention and layers of a vision tower. Each calls the stock one for what it can't do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmkernels.hf.core.overrides import has_foreign_hooks, has_stock_forward, is_override, override
from mmkernels.hf.core.state import scope
from mmkernels.hf.speed.mlp_and_norm import plain_mlp
from mmkernels.nn.plain import is_plain, project_qkv
from mmkernels.ops.add_norm.op import add_layer_norm
from mmkernels.ops.attention.op import prefix_attention, supports_head_dim
from mmkernels.ops.dense.op import linear
from mmkernels.ops.rope.op import apply_rope
from mmkernels.runtime.backends import is_left_to_inductor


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


def embed_patches(convolution: Any, stock: Any, input: Tensor) -> Tensor:
    """A patch embedding as a matrix product, which is faster on a CPU and leaves the tokens' channels dense."""
    weight = convolution.weight
    if not input.is_cpu or input.dim() != 4 or type(weight) is not nn.Parameter:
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


class Handover:
    """Lets a layer's last residual add and the next layer's first norm be one pass."""

    def __init__(self, norms: list[nn.LayerNorm]) -> None:
        self.norms = norms  # of each layer but the first
        self.total: Tensor | None = None
        self.normed: Tensor | None = None

    def take(self, hidden_states: Tensor) -> Tensor | None:
        total, normed, self.total, self.normed = self.total, self.normed, None, None
        return normed if total is hidden_states else None


def plan_handover(owner: nn.Module, layers: Sequence[Any]) -> Handover | None:
    """None if anything but transformers' own loop may come between two layers, or run one alone, as checkpoints do."""
    if torch.compiler.is_compiling() or not has_stock_forward(owner):
        return None
    norms = []
    for index, layer in enumerate(layers):
        forward: Any = vars(layer).get("forward")
        if not is_override(forward) or forward.func is not _layer or has_foreign_hooks(layer):
            return None
        parts = forward.args[2]
        norms.append(getattr(layer, parts.norm1))
        if parts.index != index or layer._compiled_call_impl or _stock_only(layer, parts):
            return None
    return Handover(norms[1:])


def _stock_only(layer: Any, parts: LayerParts) -> bool:
    return layer.training and (parts.is_stochastic or layer.gradient_checkpointing)


def _can_fuse(norm: Any, x: Tensor) -> bool:
    return is_plain(norm, nn.LayerNorm) and (weight := norm.weight).dtype == x.dtype and weight.device == x.device


def _layer(layer: Any, stock: Any, parts: LayerParts, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if scope.depth is not None and parts.index >= scope.depth:
        return hidden_states
    handover, norm = scope.handover, getattr(layer, parts.norm2)
    normed = None if handover is None else handover.take(hidden_states)
    if _stock_only(layer, parts) or is_left_to_inductor(hidden_states) or not _can_fuse(norm, hidden_states):
        return stock(hidden_states, *args, **kwargs)
    normed = getattr(layer, parts.norm1)(hidden_states) if normed is None else normed
    update = getattr(layer, parts.attention)(normed, *args, **kwargs)
    update = _layer_scale(layer, 1, update[0] if isinstance(update, tuple) else update)
    hidden_states, normed = add_layer_norm(hidden_states, update, norm.weight, norm.bias, norm.eps)
    update = _layer_scale(layer, 2, layer.mlp(normed))
    if (
        handover is None
        or parts.index >= len(handover.norms)
        or not _can_fuse(handover.norms[parts.index], hidden_states)
    ):
        return hidden_states + update
    norm = handover.norms[parts.index]
    handover.total, handover.normed = add_layer_norm(hidden_states, update, norm.weight, norm.bias, norm.eps)
    return handover.total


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
        override(mlp, "forward", plain_mlp, names)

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
