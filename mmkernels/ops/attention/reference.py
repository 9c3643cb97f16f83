from itertools import pairwise

import torch
from torch import Tensor


def prefix_attention(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, cu_seqlens: Tensor | None, scale: float
) -> Tensor:
    """softmax(scale * q k') v within each sequence. A row that may attend to no key is zero."""
    if cu_seqlens is not None and len(cu_seqlens) > 2:
        spans = [slice(*bounds) for bounds in pairwise(cu_seqlens.tolist())]
        masks = [None if key_mask is None else key_mask[:, span] for span in spans]
        pieces = [
            prefix_attention(q[:, :, span], k[:, :, span], v[:, :, span], mask, None, scale)
            for span, mask in zip(spans, masks, strict=True)
        ]
        return torch.cat(pieces, dim=2)
    if key_mask is None:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)
    mask = key_mask[:, None, None]
    has_keys = mask.any(-1, keepdim=True)  # SDPA's back ends disagree on rows without one
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask | ~has_keys, scale=scale) * has_keys
