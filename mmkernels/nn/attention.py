from typing import Any

import torch
from torch import Tensor, nn

from mmkernels.nn.plain import call_linear, is_plain, linear_from, project_qkv
from mmkernels.ops.attention.op import prefix_attention, supports_head_dim
from mmkernels.ops.dense.op import linear
from mmkernels.ops.rope.op import apply_rope

_TIMM_CLASSES = ("Attention", "AttentionRope", "EvaAttention")
_TIMM_LAYERS = ("qkv", "q_proj", "k_proj", "v_proj", "gate", "proj")
_TIMM_STEPS = ("q_norm", "k_norm", "norm", "proj_drop")
_TIMM_BIASES = ("q_bias", "v_bias")  # EVA02 keeps them outside `qkv`, and has none for k


class PrefixAttention(nn.Module):
    """A ViT self-attention block on ``[B, S, C]``. Attention reads the packed projection in place.

    Args:
        width: C.
        heads: The number of heads. Their size must be a multiple of 8 up to 128.
        prefix: The number of leading CLS, prompt or register tokens.
        bias: Whether the Q, K and V projection has a bias.
        factory: `device` and `dtype`.
    """

    def __init__(self, width: int, heads: int, *, prefix: int = 1, bias: bool = True, **factory: Any) -> None:
        if width % heads or not supports_head_dim(width // heads):
            raise ValueError(f"width / heads must be a multiple of 8 up to 128, got {width} / {heads}")
        super().__init__()
        self.heads, self.head_dim, self.prefix = heads, width // heads, prefix
        self.scale: float | None = None
        self.batch_first = True
        self.attention_dropout = 0.0
        self.unrotated = prefix  # leading tokens that `rope` has no rows for
        self.rotate_half = False  # RoPE pairs channel i with i + D / 2, not with its neighbour
        # The names are timm's, so its checkpoints load.
        self.qkv: nn.Module | None = nn.Linear(width, 3 * width, bias, **factory)
        self.q_bias: Tensor | None = None
        self.v_bias: Tensor | None = None
        self.q_norm: nn.Module = nn.Identity()
        self.k_norm: nn.Module = nn.Identity()
        self.norm: nn.Module = nn.Identity()
        self.gate: nn.Module | None = None
        self.proj: nn.Module = nn.Linear(width, width, **factory)
        self.proj_drop: nn.Module = nn.Identity()

    @classmethod
    def from_timm(cls, attention: Any, *, prefix: int | None = None) -> "PrefixAttention":
        """From the attention of a timm block, which it can replace: a plain ViT's, DINOv3's, EVA02's or PE's.

        Args:
            attention: timm's `Attention`, `AttentionRope` or `EvaAttention`.
            prefix: The leading tokens whose scores can be returned. By default the layer's own number, or 1.
        """
        held = [name for name, _ in (*attention.named_children(), *attention.named_parameters(recurse=False))]
        unknown = [name for name in held if name not in (*_TIMM_LAYERS, *_TIMM_STEPS, *_TIMM_BIASES, "attn_drop")]
        if unknown or type(attention).__name__ not in _TIMM_CLASSES:
            raise ValueError(
                f"only timm's {', '.join(_TIMM_CLASSES)} are supported, got {type(attention).__name__} with {unknown}"
            )
        unrotated = getattr(attention, "num_prefix_tokens", 1)
        width = attention.q_proj.out_features if attention.qkv is None else attention.qkv.out_features // 3
        module = cls(width, attention.num_heads, prefix=unrotated if prefix is None else prefix, device="meta")
        for name in (*_TIMM_LAYERS, *_TIMM_BIASES):
            setattr(module, name, getattr(attention, name, None))
        for name in _TIMM_STEPS:
            setattr(module, name, getattr(attention, name, nn.Identity()))
        module.unrotated, module.rotate_half = unrotated, getattr(attention, "rotate_half", False)
        module.scale, module.attention_dropout = attention.scale, attention.attn_drop.p
        return module.train(attention.training)

    @classmethod
    def from_multihead_attention(cls, attention: nn.MultiheadAttention, *, prefix: int = 1) -> "PrefixAttention":
        """For self-attention: call the result with the one input. `batch_first` is kept."""
        if attention.in_proj_weight is None or attention.bias_k is not None or attention.add_zero_attn:
            raise ValueError("kdim, vdim, add_bias_kv and add_zero_attn are not supported")
        module = cls(attention.embed_dim, attention.num_heads, prefix=prefix, device="meta")
        module.qkv = linear_from(attention.in_proj_weight, attention.in_proj_bias)
        module.proj = linear_from(attention.out_proj.weight, attention.out_proj.bias)
        module.batch_first, module.attention_dropout = attention.batch_first, attention.dropout
        return module.train(attention.training)

    def forward(
        self,
        x: Tensor,
        key_mask: Tensor | None = None,
        *,
        rope: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        return_prefix_scores: bool = False,
        attn_mask: None = None,
        is_causal: bool = False,
    ) -> Any:
        """
        Args:
            x: ``[B, S, C]``.
            key_mask: Bool ``[B, S]``, True to attend.
            rope: As timm passes it: sines and then cosines for the patches, ``[..., patches, 2 * head size]``.
            cu_seqlens: Splits a batch of one into sequences that attend only within themselves.
            return_prefix_scores: Also return the prefix tokens' attention, ``[B, heads, prefix, S]``.
            attn_mask: Must be unset. It exists because timm's blocks pass it.
            is_causal: Likewise.
        """
        if attn_mask is not None or is_causal:
            raise ValueError("PrefixAttention is non-causal and masks only keys; pass a bool [B, S] key_mask")
        if self.training and self.attention_dropout:
            raise ValueError(
                f"PrefixAttention has no attention dropout, but the layer trains with {self.attention_dropout}"
            )
        x = x if self.batch_first else x.transpose(0, 1)
        q, k, v = self._project(x)
        q, k = self.q_norm(q), self.k_norm(k)
        if rope is not None:
            q, k = [heads.type_as(v) for heads in self._rotate(q, k, rope)]
        if k.shape[1] < self.heads:
            k, v = [heads.repeat_interleave(self.heads // heads.shape[1], dim=1) for heads in (k, v)]
        result = prefix_attention(
            q,
            k,
            v,
            prefix=self.prefix,
            scale=self.scale,
            key_mask=key_mask,
            cu_seqlens=cu_seqlens,
            return_prefix_scores=return_prefix_scores,
        )
        out = result[0] if return_prefix_scores else result
        out = self.norm(out.transpose(1, 2).flatten(2))
        if self.gate is not None:
            out = out * call_linear(self.gate, x).sigmoid()
        out = self.proj_drop(call_linear(self.proj, out))
        out = out if self.batch_first else out.transpose(0, 1)
        return (out, result[1]) if return_prefix_scores else out

    def _project(self, x: Tensor) -> list[Tensor]:
        """q, k and v, each ``[B, heads, S, D]``."""
        packed: Any = self.qkv
        if packed is None:
            parts = project_qkv(x, (self.q_proj, self.k_proj, self.v_proj))
        elif self.q_bias is None or self.v_bias is None:
            parts = call_linear(packed, x).chunk(3, dim=2)
        else:
            bias = torch.cat((self.q_bias, torch.zeros_like(self.q_bias), self.v_bias))
            rows = linear(x, packed.weight, bias) if is_plain(packed) else packed(x).add(bias)
            parts = rows.chunk(3, dim=2)
        return [part.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for part in parts]

    def _rotate(self, q: Tensor, k: Tensor, rope: Tensor) -> list[Tensor]:
        sin, cos = rope.chunk(2, dim=-1)
        sin = nn.functional.pad(sin, (0, 0, self.unrotated, 0), value=0.0)
        cos = nn.functional.pad(cos, (0, 0, self.unrotated, 0), value=1.0)
        if not self.rotate_half:  # scores don't depend on the order of channels, so neighbours may become halves
            q, k, cos, sin = [x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in (q, k, cos, sin)]
        if cos.dim() == 2:
            return [apply_rope(heads, cos[None], sin[None]) for heads in (q, k)]
        return [_rotate_each_head(heads, cos, sin) for heads in (q, k)]


def _rotate_each_head(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """For angles that differ between heads or samples: every head is rotated as a sample of its own."""
    cos, sin = [table.expand(heads.shape).flatten(0, 1) for table in (cos, sin)]
    return apply_rope(heads.flatten(0, 1)[:, None], cos, sin).reshape(heads.shape)
