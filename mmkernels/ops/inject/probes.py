"""The first-use check of prefix injection."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.inject import reference
from mmkernels.runtime.probes import Noise, Probe, pull_back

_VIEWS = 3


def _samples(
    patches: Tensor, prefix: Tensor, position: Tensor, view_index: Tensor | None, *rest: Any
) -> Iterator[tuple[Any, ...]]:
    (rows, lead, channels), count = prefix.shape, 16 + patches.shape[1] % 16
    index = None if view_index is None else torch.tensor([2, 0, 2], device="cpu")
    for prefix_rows in (1, _VIEWS) if rows == 1 and index is None else (_VIEWS,):
        shapes = (_VIEWS, count, channels), (prefix_rows, lead, channels), (lead + count, channels)
        yield *map(Noise, shapes), index, *rest


def _backward_samples(grad: Tensor, *args: Any) -> Iterator[tuple[Any, ...]]:
    for sample in _samples(*args):
        views, count, channels = sample[0].shape
        yield Noise((views, grad.shape[1] - args[0].shape[1] + count, channels)), *sample


def _backward(
    grad: Tensor,
    patches: Tensor,
    prefix: Tensor,
    position: Tensor,
    view_index: Tensor | None,
    registers: Tensor | None,
    weight: Tensor,
    eps: float,
) -> tuple[Tensor, ...]:
    def standardize(tokens: Tensor) -> Tensor:
        return torch.nn.functional.layer_norm(tokens, weight.shape, eps=eps)

    wide = torch.promote_types(grad.dtype, torch.float32)
    tokens = reference.inject_prefix(patches, prefix, position, view_index, registers, None, None, eps).to(wide)
    (flow,) = pull_back(standardize, (tokens,), grad.to(wide) * weight)
    sums = torch.stack([part.sum(0) for part in (flow, grad * standardize(tokens), grad.to(wide))])
    return flow[:, grad.shape[1] - patches.shape[1] :], flow[:, : prefix.shape[1]], sums


inject_prefix = Probe(_samples, reference.inject_prefix)
inject_prefix_backward = Probe(_backward_samples, _backward)
