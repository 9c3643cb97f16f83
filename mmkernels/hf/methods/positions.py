"""Shared frame positions.

transformers reads repeated position ids as packed sequences and cuts attention there. So the ids stay sequential, and
only the rotary embedding sees them shifted down by the number of earlier tokens that repeated a position. Those
tokens are remembered on the cache, and follow it when it is reordered, cropped or copied.
"""

from typing import Any

import torch
from torch import Tensor

from mmkernels.hf.core.overrides import override, override_by_keyword
from mmkernels.hf.core.state import scope

_PLACES = "_mmkernels_repeats"  # [B, n]: where in the cache each repeating token is, or _NOWHERE
_NOWHERE = 2**62


def shift_rotary(language_model: Any) -> None:
    override_by_keyword(language_model.rotary_emb, "forward", _rotary)


def _rotary(rotary: Any, stock: Any, inputs: dict[str, Any]) -> Any:
    if scope.position_shift is not None:
        inputs["position_ids"] = inputs["position_ids"] - scope.position_shift.to(inputs["position_ids"].device)
    return stock(**inputs)


def position_shift(repeats: Tensor | None, position_ids: Tensor | None, cache: Any) -> Tensor | None:
    places = getattr(cache, _PLACES, None)
    shift = None if places is None else (places != _NOWHERE).sum(1, keepdim=True)
    if repeats is None:
        return shift
    count = repeats.cumsum(1)
    if position_ids is not None:  # a packed sequence starts 0, 1, and its count starts again
        starts = (position_ids == 0) & (position_ids.roll(-1, dims=1) == 1)
        count = count - torch.where(starts, count, 0).cummax(1).values
    return count if shift is None else count + shift


def remember(cache: Any, repeats: Tensor) -> None:
    """Call once the cache holds these tokens."""
    index = cache.get_seq_length() + torch.arange(-repeats.shape[1], 0, device=repeats.device)
    places, earlier = torch.where(repeats, index, _NOWHERE), getattr(cache, _PLACES, None)
    if not hasattr(cache, _PLACES):
        for method in ("reorder_cache", "batch_select_indices", "batch_repeat_interleave", "crop", "reset"):
            override(cache, method, _follow, method)
    setattr(cache, _PLACES, places if earlier is None else torch.cat((earlier, places), dim=1))


def _follow(cache: Any, stock: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    result, places = stock(*args, **kwargs), getattr(cache, _PLACES)
    if places is None or method == "reset":
        places = None
    elif method == "crop":
        places = torch.where(places < cache.get_seq_length(), places, _NOWHERE)
    else:
        (argument,) = (*args, *kwargs.values())
        rows = torch.as_tensor(argument, device=places.device)
        places = places.repeat_interleave(rows, dim=0) if method == "batch_repeat_interleave" else places[rows]
    setattr(cache, _PLACES, places)
    return result
