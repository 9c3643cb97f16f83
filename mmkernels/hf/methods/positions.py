"""Shared frame positions.

transformers reads repeated position ids as packed sequences and cuts attention there. So the ids stay sequential, and
only the position embedding sees them shifted down by the number of earlier tokens that repeated a position. Those
tokens are remembered on the cache, and follow it when it is reordered, cropped or copied.
"""

import inspect
import re
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from mmkernels.hf.core.overrides import override_by_keyword
from mmkernels.hf.core.state import ModelState, current
from mmkernels.hf.families.base import Family, Inputs
from mmkernels.hf.methods.method import Method
from mmkernels.hf.options import Options
from mmkernels.hf.report import Report
from mmkernels.runtime.checks import check_values

_RECORD = "_mmkernels_repeats"  # the cache's attribute
_NOWHERE = 2**62
_FOLLOWED = ("reorder_cache", "batch_select_indices", "batch_repeat_interleave", "crop", "reset")


class FramePositions(Method):
    option = "frame_positions"

    def check(self, base: PreTrainedModel, family: Family, options: Options) -> None:
        if not _position_embeddings(language_model := family.language_model(base)):
            raise ValueError(
                f"frame_positions finds no module outside the layers of {type(language_model).__name__} "
                "that takes position_ids"
            )

    def install(self, model: PreTrainedModel, state: ModelState, report: Report) -> None:
        for module, argument in _position_embeddings(state.family.language_model(model.base_model)):
            override_by_keyword(module, "forward", _embed_shifted, argument)
        report.changes.append("frame positions: one position for each view or frame")


def _position_embeddings(language_model: nn.Module) -> list[tuple[nn.Module, str]]:
    """With the name of their argument. Those inside layers would miss the shift when a checkpoint is run again."""
    found = []
    for path, module in language_model.named_modules():
        if re.search(r"(^|\.)\d+\.", path) or next(module.children(), None) is not None:
            continue
        if "position_ids" in inspect.signature(type(module).forward).parameters:
            found.append((module, "position_ids"))
        elif isinstance(module, nn.Embedding) and re.search("(wpe|position_embeddings?)$", path):
            found.append((module, "input"))
    return found


def _embed_shifted(module: nn.Module, stock: Callable[..., Any], argument: str, inputs: Inputs) -> Any:
    if (shift := current.call.position_shift) is None:
        return stock(**inputs)
    return stock(**{**inputs, argument: inputs[argument] - shift.to(inputs[argument].device)})


class _Record(NamedTuple):
    """Both are None while the cache holds only text."""

    places: Tensor | None = None  # [B, n]: where in the cache each repeating token is, or _NOWHERE
    shift: Tensor | None = None  # [B, 1]


def _record_of(places: Tensor) -> _Record:
    return _Record(places, (places != _NOWHERE).sum(1, keepdim=True))


def position_shift(
    repeats: Tensor | None, position_ids: Tensor | None, cache: Cache | None, soft: int
) -> Tensor | None:
    """What to take off this call's position ids. `soft` counts the tokens that PEFT may have put in the cache."""
    record = getattr(cache, _RECORD, None)
    if record is None and cache is not None:
        check_values(
            torch.as_tensor(cache.get_seq_length() <= soft),
            "frame_positions needs to know which cached tokens share a position, but this cache was not filled by "
            "the patched model; copy a cache with copy.deepcopy or pickle, not by its keys and values",
        )
    earlier = None if record is None else record.shift
    if repeats is None:
        return earlier
    count = repeats.cumsum(1)
    if position_ids is not None and position_ids.dim() == 2:
        check_values(
            ~(repeats[:, 1:] & (position_ids.diff() == 0)).any(),
            "position_ids already repeat within a frame; leave them sequential, since frame_positions shifts them",
        )
        starts = (position_ids == 0) & (position_ids.roll(-1, dims=1) == 1)  # of packed sequences, which count anew
        count = count - torch.where(starts, count, 0).cummax(1).values
    return count if earlier is None else count + earlier


def remember(cache: Cache, repeats: Tensor | None) -> None:
    """Call once the cache holds this call's tokens."""
    if not hasattr(cache, _RECORD):
        for name in _FOLLOWED:
            setattr(cache, name, _Follower(cache, name))
    record = getattr(cache, _RECORD, None)
    if repeats is not None:
        index = cache.get_seq_length() + torch.arange(-repeats.shape[1], 0, device=repeats.device)
        places = torch.where(repeats, index, _NOWHERE)
        if record is not None and record.places is not None:
            places = torch.cat((record.places, places), dim=1)
        setattr(cache, _RECORD, _record_of(places))
    elif record is None:
        setattr(cache, _RECORD, _Record())


class _Follower:
    """A cache's method that also updates its record. An override would hold the cache in a cycle, and so alive."""

    def __init__(self, cache: Cache, name: str) -> None:
        self.cache, self.name = weakref.ref(cache), name

    def __reduce__(self) -> tuple[object, ...]:
        return _Follower, (self.cache(), self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        if (cache := self.cache()) is None:
            raise ValueError("this shallow copy has outlived its cache; with frame_positions, use copy.deepcopy")
        result, record = getattr(type(cache), self.name)(cache, *args, **kwargs), getattr(cache, _RECORD)
        if self.name == "reset":
            setattr(cache, _RECORD, None)
        elif record is not None and record.places is not None:
            setattr(cache, _RECORD, _record_of(self._moved(cache, record.places, *args, *kwargs.values())))
        return result

    def _moved(self, cache: Cache, places: Tensor, argument: Tensor | int) -> Tensor:
        if self.name == "crop":
            return torch.where(places < cache.get_seq_length(), places, _NOWHERE)
        rows = torch.as_tensor(argument, device=places.device)
        return places.repeat_interleave(rows, dim=0) if self.name == "batch_repeat_interleave" else places[rows]
