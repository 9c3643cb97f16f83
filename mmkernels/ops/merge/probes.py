"""The first-use check of merging. Grids and windows are no part of a variant, so the samples have awkward ones."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.merge import reference
from mmkernels.ops.merge.geometry import count_cells, count_tokens, pairs
from mmkernels.runtime.probes import Noise, Probe, pull_back

_WINDOW = (2, 3)
_GRIDS = ((5, 7), (5, 7, 4, 3, 4, 3, 1, 8))  # of one size, and of several


def _samples(x: Tensor, *_: Any) -> Iterator[tuple[Any, ...]]:
    yield Noise((2, 1 + count_cells(_GRIDS[0]), x.shape[2])), _GRIDS[0], _WINDOW, 1


def _packed_samples(x: Tensor, *_: Any) -> Iterator[tuple[Any, ...]]:
    for sizes in _GRIDS:
        yield Noise((count_cells(sizes), x.shape[1])), sizes, _WINDOW


def _backward_samples(grad: Tensor, *_: Any) -> Iterator[tuple[Any, ...]]:
    for sizes, batch, prefix in zip(_GRIDS, (2, 1), (1, 0), strict=True):
        yield Noise((batch, count_tokens(sizes, _WINDOW), grad.shape[2])), sizes, _WINDOW, prefix


def _packed(x: Tensor, sizes: Sequence[int], window: Sequence[int]) -> Tensor:
    return reference.window_merge_packed(x, pairs(sizes), window)


def _backward(grad: Tensor, sizes: Sequence[int], window: Sequence[int], prefix: int) -> tuple[Tensor, ...]:
    def merge(x: Tensor) -> Tensor:
        images = x[:, prefix:].split([height * width for height, width in pairs(sizes)], 1)
        return torch.cat([reference.window_merge(*each, window) for each in zip(images, pairs(sizes), strict=True)], 1)

    return pull_back(merge, (grad.new_zeros(len(grad), prefix + count_cells(sizes), grad.shape[2]),), grad)


window_merge = Probe(_samples, reference.window_merge)
window_merge_packed = Probe(_packed_samples, _packed)
window_merge_backward = Probe(_backward_samples, _backward)
