"""Launches csrc/cuda/attention.cu, the forward pass on sm_90 for 16-bit sequences without a mask."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmkernels.runtime import gpu, nvrtc, tuning

_JOB = struct.Struct("=3q4if")  # Job after its tensors
_ROWS = 64  # of a tile of queries
_SHARED_BYTES, _RESERVED_BYTES = 228 * 1024, 1024  # a multiprocessor's, and what CUDA takes of that for each block
_BARRIER_BYTES = 256


class Shape(NamedTuple):
    """How the kernel splits its work. A table's entry has these in upper case, beside the Triton kernel's tiles."""

    groups: int  # warpgroups that compute, each on a tile of queries
    keys: int  # in a tile
    blocks: int  # on a multiprocessor
    overlap: bool
    turns: bool


def take_shape(config: tuning.Config) -> Shape | None:
    """Takes this kernel's part out of a table's entry, if it has one."""
    return Shape(*[config.pop(name.upper()) for name in Shape._fields]) if "GROUPS" in config else None


def serves(qkv: Sequence[Tensor]) -> bool:
    is_hopper = gpu.architecture(qkv[0].device) == 90
    return is_hopper and qkv[0].element_size() == 2 and all(all(tensor.stride()) for tensor in qkv)


def _slots(shape: Shape, head_dim: int) -> tuple[int, int, int]:
    """The deepest rings that fit: their slots for queries and for keys, and their bytes."""
    row_bytes = gpu.ceil_div(head_dim, 64) * 128
    for query_slots, key_slots in ((2, 4), (2, 2), (1, 2)):
        size = row_bytes * (query_slots * shape.groups * _ROWS + 2 * key_slots * shape.keys) + _BARRIER_BYTES
        if size + _RESERVED_BYTES <= _SHARED_BYTES // shape.blocks:
            return query_slots, key_slots, size
    raise ValueError(f"{shape} does not fit the shared memory at head size {head_dim}")


def forward(tensors: Sequence[Tensor], row_values: Sequence[Tensor], scale: float, shape: Shape) -> None:
    """`tensors` are q, k, v and the output."""
    out = tensors[3]
    batch, heads, length, head_dim = out.shape
    tiles, processors = gpu.ceil_div(length, _ROWS), gpu.multiprocessors(out.device)
    # Few heads are split further, until every multiprocessor has work.
    items_per_head = max(gpu.ceil_div(tiles, shape.groups), min(tiles, processors // (batch * heads)))
    items = batch * heads * items_per_head
    query_slots, key_slots, shared_bytes = _slots(shape, head_dim)
    constants = {
        "BF16": out.dtype is torch.bfloat16,
        "HEAD_DIM": head_dim,
        "GROUPS": shape.groups,
        "KEYS": shape.keys,
        "PARTIAL_KEYS": (length - 1) % shape.keys // 16 * 16 + 16,
        "BLOCKS": shape.blocks,
        "OVERLAP": shape.overlap and length > shape.keys,
        "TURNS": shape.turns,
        "QUERY_SLOTS": query_slots,
        "KEY_SLOTS": key_slots,
    }
    pair_strides = [stride // 2 for stride in out.stride()[:3]]
    nvrtc.launch(
        "attention.cu",
        tuple(f"MMK_{name}={value:d}" for name, value in constants.items()),
        "hopper_attention_forward",
        min(items, processors * shape.blocks),
        (128 * (shape.groups + 1), 1),
        (*tensors, *row_values),
        _JOB.pack(*pair_strides, heads, length, items_per_head, items, scale * math.log2(math.e)),
        box_rows=(_ROWS, shape.keys, shape.keys),
        shared_bytes=shared_bytes,
    )
