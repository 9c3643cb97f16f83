from typing import Any

from torch import Tensor, nn

from mmkernels.nn.plain import call_linear, linear_from
from mmkernels.ops.attention.op import prefix_attention, supports_head_dim


class PrefixAttention(nn.Module):
    """A ViT self-attention block on ``[B, S, C]``. Attention reads the packed projection in place."""

    def __init__(self, width: int, heads: int, *, prefix: int = 1, bias: bool = True, **factory: Any) -> None:
        if width % heads or not supports_head_dim(width // heads):
            raise ValueError(f"width / heads must be a multiple of 8 up to 128, got {width} / {heads}")
        super().__init__()
        self.heads, self.prefix = heads, prefix
        self.scale: float | None = None
        self.batch_first = True
        # The names are timm's, so its checkpoints load.
        self.qkv: nn.Module = nn.Linear(width, 3 * width, bias, **factory)
        self.q_norm: nn.Module = nn.Identity()
        self.k_norm: nn.Module = nn.Identity()
        self.norm: nn.Module = nn.Identity()
        self.proj: nn.Module = nn.Linear(width, width, **factory)
        self.proj_drop: nn.Module = nn.Identity()
        self.attention_dropout = 0.0

    @classmethod
    def from_timm(cls, attention: Any, *, prefix: int = 1) -> "PrefixAttention":
        """From timm's plain ViT `Attention`, which it can replace in a block."""
        parts = ("qkv", "q_norm", "k_norm", "norm", "proj", "proj_drop")
        extras = [name for name, _ in attention.named_children() if name not in (*parts, "attn_drop")]
        extras += [name for name, _ in attention.named_parameters(recurse=False)]
        if extras or type(attention).__name__ != "Attention":
            raise ValueError(f"only timm's plain Attention is supported, got {type(attention).__name__} with {extras}")
        module = cls(attention.qkv.out_features // 3, attention.num_heads, prefix=prefix, device="meta")
        for name in parts:
            setattr(module, name, getattr(attention, name, nn.Identity()))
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
        cu_seqlens: Tensor | None = None,
        return_prefix_scores: bool = False,
        attn_mask: None = None,
        is_causal: bool = False,
    ) -> Any:
        """`attn_mask` and `is_causal` exist because timm's blocks pass them; they must be unset."""
        if attn_mask is not None or is_causal:
            raise ValueError("PrefixAttention is non-causal and masks only keys; pass a bool [B, S] key_mask")
        if self.training and self.attention_dropout:
            raise ValueError(
                f"PrefixAttention has no attention dropout, but the layer trains with {self.attention_dropout}"
            )
        x = x if self.batch_first else x.transpose(0, 1)
        q, k, v = call_linear(self.qkv, x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        result = prefix_attention(
            self.q_norm(q),
            self.k_norm(k),
            v,
            prefix=self.prefix,
            scale=self.scale,
            key_mask=key_mask,
            cu_seqlens=cu_seqlens,
            return_prefix_scores=return_prefix_scores,
        )
        out = result[0] if return_prefix_scores else result
        out = self.proj_drop(call_linear(self.proj, self.norm(out.transpose(1, 2).flatten(2))))
        out = out if self.batch_first else out.transpose(0, 1)
        return (out, result[1]) if return_prefix_scores else out
