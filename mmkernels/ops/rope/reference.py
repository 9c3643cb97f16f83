import torch
from torch import Tensor


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [B, T, heads * D]; `cos` and `sin` are [B or 1, T, D]."""
    heads = x.unflatten(-1, (x.shape[-1] // cos.shape[-1], cos.shape[-1]))
    low, high = heads.chunk(2, dim=-1)
    return (heads * cos[:, :, None] + torch.cat((-high, low), dim=-1) * sin[:, :, None]).flatten(2).to(x.dtype)
