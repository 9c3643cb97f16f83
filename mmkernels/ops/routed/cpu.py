"""One kernel does the whole forward pass, and one the input gradient, where `gemm.takes_kernel` says so.

Otherwise each expert and projection is one library GEMM, between a gather and a scatter that also applies RoPE.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.runtime import gemm, native

_NO_ROPE = (None, None)


def route(visual_mask: Tensor, order: Tensor, text_count: Tensor) -> None:
    native.call("route", visual_mask.flatten(), order.view(-1), text_count)


def _expert_rows(order: Tensor, text_count: Tensor) -> tuple[Tensor, Tensor]:
    """The text and the visual tokens' indices."""
    rows, count = order.flatten(), int(text_count)
    native.call("check_plan", rows, text_count)
    return rows[:count], rows[count:]


def _gather(tokens: Tensor, rows: Tensor, widens: bool = True) -> Tensor:
    count = rows.shape[0]
    dtype = gemm.product_dtype(tokens.dtype, count) if widens else tokens.dtype
    gathered = tokens.new_empty(count, tokens.shape[2], dtype=dtype)
    native.call("gather_rows", tokens, rows, gathered)
    return gathered


def _scatter(source: Tensor, rows: Tensor, tokens: Tensor, angles: Sequence[Tensor | None] = _NO_ROPE) -> None:
    native.call("scatter_rows", source, rows, tokens, *angles, False)


def _project(
    x: Tensor, order: Tensor, text_count: Tensor, parameters: Sequence[Any], angles: Any, outputs: Sequence[Tensor]
) -> None:
    """`parameters` is the fields of one Projection for each output."""
    weights: list[Any] = []
    biases: list[Any] = []
    for start in range(0, len(parameters), 4):
        weights += parameters[start : start + 2]
        biases += parameters[start + 2 : start + 4]
    if gemm.takes_kernel(order.numel(), weights[0], x.dtype):
        return native.call("project", x, order.flatten(), text_count, weights, biases, *angles, False, outputs)
    for expert, rows in enumerate(_expert_rows(order, text_count)):
        if len(rows):
            gathered = _gather(x, rows)
            for i, output in enumerate(outputs):
                product = gemm.library_linear(gathered, weights[2 * i + expert], biases[2 * i + expert])
                _scatter(product, rows, output, angles if i < 2 else _NO_ROPE)


def routed_linear(x: Tensor, order: Tensor, text_count: Tensor, *rest: Any) -> None:
    _project(x, order, text_count, rest[:4], _NO_ROPE, rest[4:])


def routed_qkv(x: Tensor, order: Tensor, text_count: Tensor, *rest: Any) -> None:
    cos, sin, _, *outputs = rest[12:]
    _project(x, order, text_count, rest[:12], _NO_ROPE if cos is None else (cos.float(), sin.float()), outputs)


def routed_input_grad(
    grads: list[Tensor],
    order: Tensor,
    text_count: Tensor,
    text_weights: list[Tensor],
    visual_weights: list[Tensor],
    grad_x: Tensor,
) -> None:
    if gemm.takes_kernel(order.numel(), text_weights[0].T, grad_x.dtype):
        for i, (grad, text, visual) in enumerate(zip(grads, text_weights, visual_weights, strict=True)):
            layer = (text.T, visual.T), (None, None)
            native.call("project", grad, order.flatten(), text_count, *layer, *_NO_ROPE, i > 0, (grad_x,))
        return
    for rows, weights in zip(_expert_rows(order, text_count), (text_weights, visual_weights), strict=True):
        if len(rows):
            total = gemm.library_linear(_gather(grads[0], rows), weights[0].T)
            for grad, weight in zip(grads[1:], weights[1:], strict=True):
                total = total.float().add_(gemm.library_linear(_gather(grad, rows), weight.T))
            _scatter(total, rows, grad_x)


def routed_weight_grad(
    grads: list[Tensor], x: Tensor, order: Tensor, text_count: Tensor, visual: bool, biases: bool, *outputs: Tensor
) -> None:
    rows = _expert_rows(order, text_count)[visual]
    inputs = _gather(x, rows, widens=False)
    for i, (grad, grad_weight) in enumerate(zip(grads, outputs, strict=False)):
        gathered = _gather(grad, rows, widens=False)
        if biases:
            torch.sum(gathered, 0, out=outputs[len(grads) + i])
        if len(rows):
            gemm.project(gathered.T, (inputs.T,), (None,), (grad_weight,))
        else:
            grad_weight.zero_()
