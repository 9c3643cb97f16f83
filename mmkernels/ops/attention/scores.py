"""The prefix rows' attention weights. They are a few rows, so plain differentiable PyTorch serves every device."""

import torch
from torch import Tensor


def prefix_scores(
    q: Tensor, k: Tensor, key_mask: Tensor | None, cu_seqlens: Tensor | None, scale: float, prefix: int
) -> Tensor:
    """[B, heads, prefix, S] in at least fp32. In a packed batch, column j is the weight from j's own sequence."""
    wide = torch.promote_types(q.dtype, torch.float32)
    keys, lowest = k.to(wide), torch.finfo(wide).min
    visible = torch.ones_like(k[:, :1, None, :, 0], dtype=torch.bool) if key_mask is None else key_mask[:, None, None]
    if cu_seqlens is None or prefix == 0 or k.shape[2] == 0:
        with torch.autocast(q.device.type if q.device.type != "meta" else "cpu", enabled=False):
            logits = q[:, :, :prefix].to(wide) @ keys.mT * scale
        return logits.masked_fill(~visible, lowest).softmax(-1) * visible

    bounds, tokens = cu_seqlens.long(), torch.arange(k.shape[2], device=k.device)
    sequence = torch.searchsorted(bounds, tokens, right=True) - 1
    rows = bounds[sequence] + torch.arange(prefix, device=k.device)[:, None]  # [prefix, S]
    visible = visible & (rows < bounds[sequence + 1])  # a sequence may be shorter than the prefix
    logits = torch.stack([(q[:, :, row].to(wide) * keys).sum(-1) for row in rows.clamp(max=k.shape[2] - 1)], dim=2)
    logits = (logits * scale).masked_fill(~visible, lowest)
    per_sequence, index = logits.new_zeros(*logits.shape[:3], len(bounds) - 1), sequence.expand_as(logits)
    largest = per_sequence.scatter_reduce(3, index, logits.detach(), "amax", include_self=False)
    weights = (logits - largest[..., sequence]).exp()
    return weights / per_sequence.scatter_add(3, index, weights)[..., sequence] * visible
