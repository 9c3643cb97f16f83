"""Adds a token to transformers' DynamicCache without copying the tokens that it holds.

The cache stays the stock class, and its keys and values stay plain tensors. They only have room after each head's last
token. A tensor grows into that room when nothing but the cache can see it or its memory. Otherwise it is copied, as
stock always does, so a tensor that someone has kept never changes.
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from mmkernels.hf.core.overrides import is_library_code
from mmkernels.runtime.private_torch import count_owners

_MOST_ROOM = 64  # tokens
_NAMES = ("keys", "values")


def growable_layers(
    cache: Cache | None, indices: Sequence[int], x: Tensor, heads: int, head_dim: int
) -> list[DynamicLayer] | None:
    """None unless each layer would only append, and holds equally many tokens of x's batch, dtype and device."""
    if cache is None or type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
        return None
    if len(set(indices)) < len(indices) or not 0 <= min(indices) <= max(indices) < len(cache.layers):
        return None
    if not (is_library_code(DynamicCache.update) and is_library_code(DynamicLayer.update)):
        return None
    layers, expected = [], None
    for index in indices:
        layer = cache.layers[index]
        if type(layer) is not DynamicLayer or "update" in layer.__dict__:
            return None
        for held in (layer.keys, layer.values):
            if type(held) is not Tensor:
                return None
            if expected is None and held.dim() == 4:
                expected = (len(x), heads, held.shape[2], head_dim), x.dtype, x.device
            if (held.shape, held.dtype, held.device) != expected:
                return None
        layers.append(layer)
    return layers


def _references(holder: dict[str, Tensor], name: str) -> tuple[int, ...]:
    return sys.getrefcount(holder[name]), *count_owners(holder[name])


_UNSHARED = _references({"keys": torch.empty(1, device="cpu")}, "keys")


def lengthen(layers: Sequence[DynamicLayer]) -> list[Tensor]:
    """Each layer's keys and values, now with one more token, which the caller must fill in."""
    batch, heads, length, head_dim = layers[0].keys.shape
    longer, may_edit_inference = (batch, heads, length + 1, head_dim), torch.is_inference_mode_enabled()
    tensors = []
    for layer in layers:
        holder = layer.__dict__
        for name in _NAMES:
            is_unshared = len(_UNSHARED) > 1 and _references(holder, name) == _UNSHARED
            held = holder[name]
            if is_unshared and _has_room(held, longer) and (may_edit_inference or not held.is_inference()):
                held.as_strided_(longer, held.stride())
            else:
                holder[name] = _with_room(held, longer)
            tensors.append(holder[name])
    return tensors


def _has_room(held: Tensor, longer: tuple[int, int, int, int]) -> bool:
    batch, heads, length, head_dim = longer
    strides = held.stride()
    return (
        strides[1] >= length * head_dim
        and strides == (heads * strides[1], strides[1], head_dim, 1)
        and held.untyped_storage().nbytes() >= (held.storage_offset() + batch * strides[0]) * held.itemsize
    )


def _with_room(held: Tensor, longer: tuple[int, int, int, int]) -> Tensor:
    """The room is zeros, since saving a tensor saves all of its memory."""
    batch, heads, length, head_dim = longer
    room = held.new_zeros(()).expand(batch, heads, 1 + min(_MOST_ROOM, length // 16), head_dim)
    roomy = torch.cat((held, room), dim=2).contiguous()
    return roomy.as_strided_(longer, roomy.stride())


class Appender:
    """Takes the place of a cache whose layers are `growable_layers`."""

    def __init__(self, layers: dict[int, DynamicLayer]) -> None:
        self.layers = layers

    def update(self, key: Tensor, value: Tensor, index: int, **_: object) -> tuple[Tensor, Tensor]:
        keys, values = lengthen([self.layers[index]])
        keys.narrow(2, -1, 1).copy_(key)
        values.narrow(2, -1, 1).copy_(value)
        return keys, values
