"""It has no GPU kernel, since SDPA's are the fastest there."""

from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.attention.op import allocate, check_heads, check_saved, token_major
from mmkernels.ops.decoder_attention import reference
from mmkernels.runtime.casts import cast_down
from mmkernels.runtime.checks import check_limit, check_tensor
from mmkernels.runtime.registry import Op


def decoder_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """SDPA on the CPU: q is ``[B, heads, T, D]``, k and v ``[B, kv heads, S, D]``, `mask` bool ``[B or 1, T, S]``."""
    batch, heads, length, head_dim = q.shape
    if length > 1 or causal or torch.is_grad_enabled() or not (q.dtype is k.dtype is v.dtype):  # as under autocast
        return _attention.main_output(q, k, v, mask, causal, scale)
    # Decoding: a group's heads become the queries of one head, so that its keys are read once.
    _check(q, k, v, mask, causal, scale)
    q = q.reshape(batch, k.shape[1], heads // k.shape[1] * length, head_dim)
    mask = None if mask is None else mask.expand(-1, q.shape[2], -1)
    return _attention.main_output(q, k, v, mask, False, scale).reshape(batch, heads, length, head_dim)


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> None:
    check_heads(q, scale)
    if q.is_cuda:
        raise ValueError(f"decoder_attention takes CPU tensors, got {q.device}; use SDPA there")
    batch, heads, length, head_dim = q.shape
    check_tensor("k", k, (batch, "kv heads", "S", head_dim), q)
    check_tensor("v", v, k.shape, q)
    check_limit("the number of keys", k.shape[2])
    if k.shape[1] == 0 or heads % k.shape[1] or k.shape[2] == 0:
        raise ValueError(f"k needs at least one token, and heads that divide q's {heads}; got shape {list(k.shape)}")
    if mask is not None:
        check_tensor("mask", mask, ("B or 1", length, k.shape[2]), q, (torch.bool,))
        if mask.shape[0] != 1 and mask.shape[0] != batch:
            raise ValueError(f"the mask's batch size must be 1 or {batch}, got {mask.shape[0]}")
        if causal:
            raise ValueError("give a mask or causal=True, not both")


def _check_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, *rest: Any) -> None:
    _check(q, k, v, *rest)
    check_saved(grad, q, out, stats)


_OPTIONS = "Tensor? mask, bool causal, float scale"
_attention = Op(
    __package__,
    f"decoder_attention(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)",
    _check,
    allocate,
    lambda *args: (reference.decoder_attention(*args), None),
    cast_down,
)
_attention_backward = Op(
    __package__,
    f"decoder_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor stats, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor)",
    _check_backward,
    lambda grad, q, k, *_: (token_major(q), token_major(k), token_major(k)),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, mask, *ctx.options = inputs
    ctx.save_for_backward(q, k, v, *output, mask)
    ctx.mark_non_differentiable(output[1])


_attention.differentiate(
    lambda ctx, grad, _: (*_attention_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None), _save
)
