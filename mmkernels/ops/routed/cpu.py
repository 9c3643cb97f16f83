"""One library GEMM per expert and projection, between a C++ gather and a C++ scatter that also applies RoPE."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmkernels.ops.rope.cpu import angle_tables
from mmkernels.ops.routed.arguments import Projection, split_qkv
from mmkernels.runtime import gemm, native

_NO_ROPE = (None, None)
_SHORT = 512  # rows; up to here a library GEMM spends much of its time repacking the weight


def route(visual_mask: Tensor, order: Tensor, text_count: Tensor) -> None:
    native.call("route", visual_mask.flatten(), order.view(-1), text_count)


def _expert_rows(order: Tensor, text_count: Tensor) -> tuple[Tensor, Tensor]:
    """The text and the visual tokens' indices. They become addresses, so a forged plan must stop here."""
    rows, count = order.flatten(), int(text_count)
    indices = rows.detach().numpy()
    in_range = 0 <= count <= len(indices) and indices.min() >= 0 and indices.max() < len(indices)
    if not in_range or np.bincount(indices).max() != 1:
        raise ValueError("the plan does not list each token exactly once; make it with mmkernels.route")
    return rows[:count], rows[count:]


def _gather(tokens: Tensor, rows: Tensor) -> Tensor:
    gathered = tokens.new_empty(len(rows), tokens.shape[2], dtype=gemm.product_dtype(tokens.dtype, len(rows)))
    native.call("gather_rows", tokens.flatten(0, 1), rows, gathered)
    return gathered


def _scatter(source: Tensor, rows: Tensor, tokens: Tensor, angles: Sequence[Tensor | None] = _NO_ROPE) -> None:
    native.call("scatter_rows", source, rows, tokens.flatten(0, 1), *angles, False)


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Measured with AVX2 only, so other CPUs keep the library.
    if rows.dtype != torch.float32 or not gemm.FEW_ROWS < rows.shape[0] <= _SHORT or native.instruction_set != "avx2":
        return gemm.linear(rows, weight, bias)
    out = rows.new_empty(rows.shape[0], weight.shape[0])
    native.call("short_linear", rows, weight, bias, out)
    return out


def _project(
    x: Tensor, experts: Sequence[Tensor], projections: Sequence[Projection], outputs: Sequence[Tensor], angles: Any
) -> None:
    for expert, rows in enumerate(experts):
        if len(rows):
            gathered = _gather(x, rows)
            for i, (projection, output) in enumerate(zip(projections, outputs, strict=True)):
                weight, bias = projection[:2][expert], projection[2:][expert]
                _scatter(_linear(gathered, weight, bias), rows, output, angles if i < 2 else _NO_ROPE)


def routed_linear(x: Tensor, order: Tensor, text_count: Tensor, *rest: Any) -> None:
    _project(x, _expert_rows(order, text_count), [Projection(*rest[:4])], rest[4:], _NO_ROPE)


def routed_qkv(x: Tensor, order: Tensor, text_count: Tensor, *rest: Any) -> None:
    projections, (cos, sin, _, *outputs) = split_qkv(rest)
    angles = _NO_ROPE if cos is None else angle_tables(len(x), cos, sin)
    _project(x, _expert_rows(order, text_count), projections, outputs, angles)


def routed_input_grad(
    grads: list[Tensor],
    order: Tensor,
    text_count: Tensor,
    text_weights: list[Tensor],
    visual_weights: list[Tensor],
    grad_x: Tensor,
) -> None:
    for rows, weights in zip(_expert_rows(order, text_count), (text_weights, visual_weights), strict=True):
        if len(rows):
            total = gemm.linear(_gather(grads[0], rows), weights[0].T)
            for grad, weight in zip(grads[1:], weights[1:], strict=True):
                total = total.float().add_(gemm.linear(_gather(grad, rows), weight.T))
            _scatter(total, rows, grad_x)


def routed_weight_grad(
    grads: list[Tensor], x: Tensor, order: Tensor, text_count: Tensor, visual: bool, *outputs: Tensor
) -> None:
    rows = _expert_rows(order, text_count)[visual]
    inputs = _gather(x, rows)
    for grad, grad_weight, grad_bias in zip(grads, outputs, outputs[len(grads) :], strict=False):
        gathered = _gather(grad, rows)
        gemm.transposed_product(gathered, inputs, grad_weight)
        grad_bias.copy_(torch.sum(gathered, 0))
