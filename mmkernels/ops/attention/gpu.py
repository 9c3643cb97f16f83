from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops import tiles as tables
from mmkernels.ops.attention import hopper, kernels
from mmkernels.ops.attention.op import scale_of
from mmkernels.runtime import gpu, tuning

_MAX_TOKEN_STRIDE = 2**23  # offsets inside a tile are 32-bit
_BOUNDS_PER_PROGRAM = 1024


def _aligned(tensor: Tensor) -> Tensor:
    """The tensor itself if the kernels can read it 16 bytes at a time, or else a copy."""
    batch, head, token, dim = tensor.stride()
    aligned = (batch | head | token) % 8 == 0 and tensor.data_ptr() % 16 == 0
    if aligned and dim == 1 and tensor.shape[3] <= token < _MAX_TOKEN_STRIDE:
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
    sequences = tables.packed_sequences(cu_seqlens)
    cu_seqlens = None if sequences is None else cu_seqlens
    lead, windows = tables.peeled_tokens(length, sequences), tables.are_windows(length, sequences)
    tiles = tables.lookup(name, q, tables.attention_class(length, head_dim, key_mask is not None, sequences))
    strides = tuple(tensor.stride()[:3] for tensor in tensors)
    can_specialize = name == "attention_forward" and key_mask is None and sequences is None and q.element_size() == 2
    if (shape := hopper.take_shape(tiles)) and can_specialize and hopper.serves(tensors[:3]):
        return hopper.forward(tensors, row_values, scale_of(q, scale), shape)
    if tiles.pop("WARP_SPECIALIZE", False) and can_specialize:
        return _launch_specialized(tensors, strides, row_values, scale_of(q, scale), tiles)
    if sequences is None:
        slots = gpu.ceil_div(length - lead, tiles["BLOCK_OWN"]) + (lead > 0)
    else:
        slots = sequences if windows else max(1, sequences + (length - 1) // tiles["BLOCK_OWN"])
    gpu.launch(
        getattr(kernels, name),
        batch * heads * slots,
        q,
        *(tensors, strides, row_values),
        None if key_mask is None else key_mask.contiguous().view(torch.uint8),
        *(*gpu.contiguous(cu_seqlens), sequences or 0, heads, length, lead, slots, scale_of(q, scale)),
        HEAD_DIM=head_dim,
        EDGES=_edges(head_dim),
        PEELED=lead > 0,
        RAGGED=cu_seqlens is not None or (length - lead) % tiles["BLOCK_SWEPT"] != 0,
        WINDOWS=windows,
        **tiles,
    )


def _launch_specialized(
    tensors: tuple[Tensor, ...],
    strides: tuple[tuple[int, ...], ...],
    row_values: tuple[Tensor, ...],
    scale: float,
    tiles: tuning.Config,
) -> None:
    batch, heads, length, head_dim = tensors[0].shape
    slots = gpu.ceil_div(length, tiles["BLOCK_OWN"])
    gpu.launch_with_descriptors(
        kernels.attention_forward_specialized,
        batch * heads * slots,
        tensors[0],
        *(tensors, strides, row_values, heads, length, slots, scale),
        HEAD_DIM=head_dim,
        PADDED=max(16, gpu.power_of_two(head_dim)),
        RAGGED=length % tiles["BLOCK_SWEPT"] != 0,
        **tiles,
    )


def _check_bounds(cu_seqlens: Tensor, tokens: int) -> None:
    """Asserts on the device, as torch's indexing does, since reading back would stall."""
    programs, arguments = gpu.ceil_div(len(cu_seqlens), _BOUNDS_PER_PROGRAM), (len(cu_seqlens) - 1, tokens)
    gpu.launch(
        kernels.check_bounds, programs, cu_seqlens, cu_seqlens.contiguous(), *arguments, BLOCK=_BOUNDS_PER_PROGRAM
    )


def prefix_attention(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Any, cu_seqlens: Any, scale: float | None, out: Tensor, stats: Tensor
) -> None:
    if cu_seqlens is not None:
        _check_bounds(cu_seqlens, q.shape[2])
    _launch("attention_forward", (*map(_aligned, (q, k, v)), out), stats.unbind(), key_mask, cu_seqlens, scale)


def prefix_attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *rest: Any) -> None:
    stats, *options, grad_q, grad_k, grad_v = rest
    inputs = tuple(map(_aligned, (q, k, v, grad)))
    row_values = (*stats.contiguous().unbind(), stats.new_empty(stats.shape[1:]))  # the first launch fills the last
    _launch("attention_grad_q", (*inputs, _aligned(out), grad_q), row_values, *options)
    _launch("attention_grad_kv", (*inputs, grad_k, grad_v), row_values, *options)
