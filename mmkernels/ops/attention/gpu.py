from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.attention import kernels
from mmkernels.ops.attention.op import scale_of
from mmkernels.ops.attention.packing import check_bounds
from mmkernels.runtime import gpu

_MAX_TOKEN_STRIDE = 2**23  # offsets inside a tile are 32-bit


def _aligned(tensor: Tensor) -> Tensor:
    """The tensor itself if the kernels can read it 16 bytes at a time, or else a copy."""
    batch, head, token, dim = tensor.stride()
    if dim == 1 and (batch | head | token) % 8 == 0 and token < _MAX_TOKEN_STRIDE and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _edges(head_dim: int) -> tuple[int, ...]:
    """Where the head splits into powers of two: (0, 64, 80) for 72 and 80, (0, 64, 96, 112) for 112."""
    padded = gpu.ceil_div(head_dim, 16) * 16
    return tuple(accumulate([width for width in (128, 64, 32, 16) if padded & width], initial=0))


def _launch(
    name: str, tensors: tuple[Tensor, ...], row_values: tuple[Tensor, ...], key_mask: Any, cu_seqlens: Any, scale: Any
) -> None:
    q = tensors[0]
    batch, heads, length, head_dim = q.shape
    # The few tokens by which a sequence exceeds whole tiles, such as a CLS, are peeled off the front.
    lead = length % 64 if cu_seqlens is None and length > 64 and length % 64 <= kernels.LEAD.value else 0
    body = length - lead
    dim_class = "d64" if head_dim <= 64 else "d96" if head_dim <= 96 else "d128"
    tiles = gpu.tiles(name, q, dim_class, "long" if body % 128 == 0 or body > 1024 else "short")
    if cu_seqlens is None:
        sequences, slots = 0, gpu.ceil_div(body, tiles["BLOCK_OWN"]) + (lead > 0)
    else:
        sequences, cu_seqlens = len(cu_seqlens) - 1, cu_seqlens.contiguous()
        slots = length // tiles["BLOCK_OWN"] + sequences
    gpu.launch(
        getattr(kernels, name),
        batch * heads * slots,
        q,
        *(tensors, tuple(tensor.stride()[:3] for tensor in tensors), row_values),
        None if key_mask is None else key_mask.contiguous().view(torch.uint8),
        *(cu_seqlens, sequences, heads, length, lead, slots, scale_of(q, scale)),
        HEAD_DIM=head_dim,
        EDGES=_edges(head_dim),
        PEELED=lead > 0,
        RAGGED=cu_seqlens is not None or body % tiles["BLOCK_SWEPT"] != 0,
        **tiles,
    )


def prefix_attention(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Any, cu_seqlens: Any, scale: float | None, out: Tensor, stats: Tensor
) -> None:
    check_bounds(cu_seqlens, q.shape[2])
    _launch("attention_forward", (*map(_aligned, (q, k, v)), out), stats.unbind(), key_mask, cu_seqlens, scale)


def prefix_attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *rest: Any) -> None:
    stats, *options, grad_q, grad_k, grad_v = rest
    inputs = tuple(map(_aligned, (q, k, v, grad)))
    row_values = (*stats.contiguous().unbind(), stats.new_empty(stats.shape[1:]))  # the first launch fills the last
    _launch("attention_grad_q", (*inputs, _aligned(out), grad_q), row_values, *options)
    _launch("attention_grad_kv", (*inputs, grad_k, grad_v), row_values, *options)
