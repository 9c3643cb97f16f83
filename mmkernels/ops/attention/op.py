import math
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.attention import reference
from mmkernels.ops.attention.packing import check_bounds
from mmkernels.ops.attention.scores import prefix_scores
from mmkernels.runtime.casts import cast_down
from mmkernels.runtime.checks import as_int, check_limit, check_tensor
from mmkernels.runtime.registry import Op

MAX_PREFIX = 16
MAX_HEAD_DIM = 128


def prefix_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    prefix: int = 1,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    return_prefix_scores: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """Exact non-causal attention on ``[B, heads, S, D]``, equal to SDPA.

    `key_mask` is bool ``[B, S]``, True to attend. `cu_seqlens`, ``[sequences + 1]``, splits a batch of one into
    sequences that attend only within themselves. `prefix` counts the leading CLS, prompt or register tokens; with
    `return_prefix_scores` their attention, ``[B, heads, prefix, S]``, is returned after the output.
    """
    if not isinstance(q, Tensor) or q.dim() != 4:
        check_tensor("q", q, ("B", "heads", "S", "D"))
    prefix = as_int("prefix", prefix)
    if not 0 <= prefix <= MAX_PREFIX:
        raise ValueError(f"prefix must be from 0 to {MAX_PREFIX}, got {prefix}")
    if prefix > 1 and 0 < q.shape[2] < prefix:
        raise ValueError(f"prefix is {prefix}, but the sequence has only {q.shape[2]} tokens")
    if cu_seqlens is not None:
        if not isinstance(cu_seqlens, Tensor) or cu_seqlens.dtype is not torch.int32:
            check_tensor("cu_seqlens", cu_seqlens, ("sequences + 1",), dtypes=(torch.int32, torch.int64))
            cu_seqlens = cu_seqlens.clamp(-1, 2**31 - 1).int()
        cu_seqlens = cu_seqlens.to(q.device)
    scale = None if scale is None else float(scale)
    if scale is not None and scale <= 0:  # the kernels find a row's largest logit before they scale it
        q, scale = (q * 0, 1.0) if scale == 0 else (-q, -scale)
    out = _attention.main_output(q, k, v, key_mask, cu_seqlens, scale)
    if not return_prefix_scores:
        return out
    return out, prefix_scores(q, k, key_mask, cu_seqlens, scale_of(q, scale), prefix).to(out.dtype)


def supports_head_dim(head_dim: int) -> bool:
    return 0 < head_dim <= MAX_HEAD_DIM and head_dim % 8 == 0


def scale_of(q: Tensor, scale: float | None) -> float:
    return q.shape[3] ** -0.5 if scale is None else scale


def check_heads(q: Tensor, scale: float | None) -> None:
    check_tensor("q", q, ("B", "heads", "S", "D"))
    if not supports_head_dim(q.shape[3]):
        raise ValueError(f"the head size must be a multiple of 8 up to {MAX_HEAD_DIM}, got {q.shape[3]}")
    check_limit("the sequence length", q.shape[2])
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale must be finite and positive, got {scale}")


def _check(q: Tensor, k: Tensor, v: Tensor, key_mask: Any, cu_seqlens: Any, scale: float | None) -> None:
    check_heads(q, scale)
    check_tensor("k", k, q.shape, q)
    check_tensor("v", v, q.shape, q)
    batch, _, length, _ = q.shape
    if key_mask is not None:
        check_tensor("key_mask", key_mask, (batch, length), q, (torch.bool,))
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, ("sequences + 1",), q, (torch.int32,))
        if batch != 1 or cu_seqlens.shape[0] < 1:
            raise ValueError(
                "cu_seqlens needs at least one entry and q of shape [1, heads, total tokens, D]; "
                f"got {cu_seqlens.shape[0]} entries and batch size {batch}"
            )


def token_major(q: Tensor) -> Tensor:
    """Laid out as [B, S, heads, D], which is what the projections on either side read and write."""
    _, heads, length, head_dim = q.shape
    return q.new_empty_strided(q.shape, (length * heads * head_dim, head_dim, heads * head_dim, 1))


def allocate(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The second output is each row's largest unscaled logit and the log2 of its sum of weights, for backward."""
    return token_major(q), q.new_empty(2, *q.shape[:3], dtype=torch.float32)


def _reference(q: Tensor, k: Tensor, v: Tensor, key_mask: Any, cu_seqlens: Any, scale: Any) -> tuple[Tensor, None]:
    check_bounds(cu_seqlens, q.shape[2])
    return reference.prefix_attention(q, k, v, key_mask, cu_seqlens, scale_of(q, scale)), None


def _check_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, *rest: Any) -> None:
    _check(q, k, v, *rest)
    check_saved(grad, q, out, stats)


def check_saved(grad: Tensor, q: Tensor, out: Tensor, stats: Tensor) -> None:
    check_tensor("grad", grad, q.shape, q)
    check_tensor("out", out, q.shape, q)
    check_tensor("stats", stats, (2, *q.shape[:3]), q, (torch.float32,))


_OPTIONS = "Tensor? key_mask, Tensor? cu_seqlens, float? scale"
_attention = Op(
    __package__,
    f"prefix_attention(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)",
    _check,
    allocate,
    _reference,
    cast_down,
)
_attention_backward = Op(
    __package__,
    f"prefix_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor stats, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor)",
    _check_backward,
    lambda grad, *_: (token_major(grad), token_major(grad), token_major(grad)),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, key_mask, cu_seqlens, ctx.scale = inputs
    ctx.save_for_backward(q, k, v, *output, key_mask, cu_seqlens)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or a launch fills the second output's gradient with zeros


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    grads = (None,) * 3 if grad is None else _attention_backward(grad, *ctx.saved_tensors, ctx.scale)
    return *grads, None, None, None


_attention.differentiate(_backward, _save)
