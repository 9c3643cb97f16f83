"""The first-use check of attention.

The plain forms here also stand in for a refused kernel under torch.ops. So they give the row statistics that the other
direction's kernel reads, hold only a block of S x S at a time, and read nothing back.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.attention.op import scale_of
from mmkernels.runtime import probes
from mmkernels.runtime.probes import Noise, Probe

_BLOCK_ELEMENTS = 2**25
_LONG = 1200  # tokens; from here on a sample has no more heads than the user's call


def _samples(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, cu_seqlens: Tensor | None, scale: float | None
) -> Iterator[tuple[Any, ...]]:
    for length in probes.lengths(q.shape[2]):
        # From 2 to 5, with the user's remainder by 4, on which strides and the statistics' alignment depend.
        batch, heads = ((size - 2) % 4 + 2 for size in q.shape[:2])
        if length > _LONG:
            batch, heads = min(batch, q.shape[0]), min(heads, q.shape[1])
        batch = batch if cu_seqlens is None else 1
        tokens = Noise((batch, heads, length, q.shape[3]))
        mask = None if key_mask is None else probes.mask(batch, length)
        for sequences in (None,) if cu_seqlens is None else (3, length // 48 + 1, 1):  # long ones, windows, one
            yield tokens, tokens, tokens, mask, None if sequences is None else _bounds(length, sequences), None


def _bounds(length: int, sequences: int) -> Tensor:
    cuts = torch.randint(length + 1, (sequences + 1,), generator=probes.generator(), device="cpu").sort().values
    cuts[0], cuts[-1] = 0, length
    return cuts.int()


def _backward_samples(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Iterator[tuple[Any, ...]]:
    for tokens, _, _, *options in _samples(q, k, v, *rest[2:]):
        yield *[tokens] * 5, Noise((2, *tokens.shape[:3])), *options


def _with_saved(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Any, ...]:
    return grad, q, k, v, *_forward(q, k, v, *rest[2:]), *rest[2:]


def _widen(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors]


def _blocks(
    q: Tensor, k: Tensor, key_mask: Tensor | None, cu_seqlens: Tensor | None, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each block of queries: its place, its attention weights, and its statistics."""
    batch, heads, length, _ = q.shape
    step, tokens = max(1, _BLOCK_ELEMENTS // (batch * heads * length)), torch.arange(length, device=q.device)
    sequence = None if cu_seqlens is None else torch.searchsorted(cu_seqlens.long(), tokens, right=True)
    for start in range(0, length, step):
        block = slice(start, start + step)
        logits = q[:, :, block] @ k.mT
        if key_mask is not None:
            logits.masked_fill_(~key_mask[:, None, None], -math.inf)
        if sequence is not None:
            logits.masked_fill_(sequence[block, None] != sequence, -math.inf)
        largest = logits.amax(-1, keepdim=True)
        largest.masked_fill_(largest == -math.inf, 0)  # a row with no keys
        weights = ((logits - largest) * scale).exp()
        total = weights.sum(-1, keepdim=True).clamp(min=1)
        yield block, weights / total, torch.stack((largest, total.log2()))[..., 0]


def _forward(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, cu_seqlens: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    q, k, v = _widen(q, k, v)
    out, stats = q.new_empty(q.shape), q.new_empty(2, *q.shape[:3])
    for block, weights, block_stats in _blocks(q, k, key_mask, cu_seqlens, scale_of(q, scale)):
        out[:, :, block], stats[..., block] = weights @ v, block_stats
    return out, stats


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    _, _, key_mask, cu_seqlens, scale = rest
    (grad, q, k, v), scale = _widen(grad, q, k, v), scale_of(q, scale)
    grad_q, grad_k, grad_v = (q.new_zeros(q.shape) for _ in range(3))
    for block, weights, _ in _blocks(q, k, key_mask, cu_seqlens, scale):
        grad_weights = grad[:, :, block] @ v.mT
        grad_logits = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True)) * scale
        grad_q[:, :, block] = grad_logits @ k
        grad_k += grad_logits.mT @ q[:, :, block]
        grad_v += weights.mT @ grad[:, :, block]
    return grad_q, grad_k, grad_v


prefix_attention = Probe(_samples, _forward)
prefix_attention_backward = Probe(_backward_samples, _backward, _with_saved)
