import torch
from torch import Tensor


def decoder_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """Each group of query heads shares a head of k and v. Query i sees the keys that its row of `mask` marks or, if
    `causal`, keys 0 to i. A row that sees no key is zero."""
    mask = None if mask is None else mask[:, None]
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True
    )
