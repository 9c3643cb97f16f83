"""The first-use check of the routed products. Their widths are constants of a variant, so only the tokens are few."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.routed import reference
from mmkernels.ops.routed.op import qkv_reference
from mmkernels.runtime import probes
from mmkernels.runtime.probes import Noise, Probe

Sample = tuple[Any, ...]
_RUN = 160  # longer than a tile, since a tile that is one run of tokens is loaded in another way


def token_grids(x: Tensor) -> Iterator[tuple[int, int]]:
    """Growing batch sizes and lengths."""
    for count in probes.lengths(x.shape[0] * x.shape[1]):
        if count % 2 == 0:
            yield 2, count // 2
        yield 1, count


def parameters(tensors: Sequence[Tensor | None]) -> list[Noise | Tensor | None]:
    return [probes.weights(tensor) if tensor is not None and tensor.dim() == 2 else tensor for tensor in tensors]


def _plan(grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    visual = probes.mask(*grid)
    if visual.numel() > _RUN:
        visual.view(-1)[:_RUN] = True
    return reference.route(visual)


def _like(tokens: Tensor, grid: tuple[int, int]) -> Noise:
    return Noise((*grid, tokens.shape[2]))


def _linear_samples(x: Tensor, order: Tensor, text_count: Tensor, *projections: Tensor | None) -> Iterator[Sample]:
    for grid in token_grids(x):
        yield _like(x, grid), *_plan(grid), *parameters(projections)


def _qkv_samples(*args: Any) -> Iterator[Sample]:
    *before, cos, _, head_dim = args
    for sample in _linear_samples(*before):
        batch, length, _ = sample[0].shape
        angles = None if cos is None else Noise((min(batch, len(cos)), length, head_dim))
        yield *sample, angles, angles, head_dim


def _input_grad_samples(grads: list[Tensor], order: Tensor, text_count: Tensor, *experts: Any) -> Iterator[Sample]:
    for grid in token_grids(grads[0]):
        yield [_like(grad, grid) for grad in grads], *_plan(grid), *map(parameters, experts)


def _weight_grad_samples(
    grads: list[Tensor], x: Tensor, order: Tensor, count: Tensor, *flags: bool
) -> Iterator[Sample]:
    for grid in token_grids(x):
        yield [_like(grad, grid) for grad in grads], _like(x, grid), *_plan(grid), *flags


def _input_grad(
    grads: list[Tensor], order: Tensor, text_count: Tensor, text_weights: list[Tensor], visual_weights: list[Tensor]
) -> Tensor:
    parts = [
        reference.routed_linear(grad, order, text_count, text.T, visual.T, None, None)
        for grad, text, visual in zip(grads, text_weights, visual_weights, strict=True)
    ]
    return torch.stack(parts).sum(0)


def _weight_grad(
    grads: list[Tensor], x: Tensor, order: Tensor, text_count: Tensor, visual: bool, biases: bool
) -> list[Tensor]:
    is_own = reference.visual_mask(order, text_count)[..., None] == visual
    rows, *flows = [torch.where(is_own, tokens, 0).flatten(0, 1) for tokens in (x, *grads)]
    return [flow.T @ rows for flow in flows] + [flow.sum(0) for flow in flows if biases]


def _route_samples(visual_mask: Tensor) -> Iterator[Sample]:
    yield (probes.mask(1, 8192 + visual_mask.numel() % 128),)  # several of the kernel's blocks
    yield (probes.mask(*visual_mask.shape),)


route = Probe(_route_samples, reference.route)
routed_linear = Probe(_linear_samples, reference.routed_linear)
routed_qkv = Probe(_qkv_samples, qkv_reference)
routed_input_grad = Probe(_input_grad_samples, _input_grad)
routed_weight_grad = Probe(_weight_grad_samples, _weight_grad)
