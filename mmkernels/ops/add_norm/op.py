from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.add_norm import reference
from mmkernels.runtime.checks import check_limit, check_rows, check_tensor
from mmkernels.runtime.registry import Op, cast_down, cast_to_widest, reference_grads

MAX_CHANNELS = 32768  # a GPU program holds one whole row
_MAX_GROUPS = 1024


def add_layer_norm(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """``x + update`` and its LayerNorm over the last dimension, in one pass."""
    return _add_norm(x, update, weight, bias, float(eps))


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """Llama's RMSNorm over the last dimension, in one pass. For backward it keeps only `x`."""
    return _rms_norm(x, weight, float(eps))


def cast_for_norm(dtype: torch.dtype, args: Sequence[Any]) -> Sequence[Any]:
    """CUDA autocast runs layer_norm in fp32; CPU autocast leaves it alone."""
    return cast_down(torch.float32, args) if args[0].is_cuda else cast_to_widest(dtype, args)


def _check(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> None:
    check_rows("x", x)
    check_limit("the number of channels", x.shape[-1], MAX_CHANNELS)
    check_tensor("update", update, x.shape, x)
    check_tensor("weight", weight, x.shape[-1:], x)
    if bias is not None:
        check_tensor("bias", bias, x.shape[-1:], x)


def _check_backward(grad_total: Tensor, grad_normed: Tensor, total: Tensor, weight: Tensor, eps: float) -> None:
    _check(grad_total, grad_normed, weight, None, eps)
    check_tensor("total", total, grad_total.shape, grad_total)


def _allocate_backward(grad: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    groups = torch.sym_min(grad.numel() // grad.shape[-1] // 16 + 2, _MAX_GROUPS)
    return grad.new_empty(grad.shape), grad.new_empty(groups, 2, grad.shape[-1], dtype=torch.float32)


_add_norm = Op(
    __package__,
    "add_layer_norm(Tensor x, Tensor update, Tensor weight, Tensor? bias, float eps) -> (Tensor, Tensor)",
    _check,
    lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
    reference.add_layer_norm,
    cast_for_norm,
)
# The second output is the weight's and the bias's gradient, summed over each of several groups of rows.
_add_norm_backward = Op(
    __package__,
    "add_layer_norm_backward(Tensor grad_total, Tensor grad_normed, Tensor total, Tensor weight, float eps)"
    " -> (Tensor, Tensor)",
    _check_backward,
    _allocate_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, weight, _, ctx.eps = inputs
    ctx.save_for_backward(output[0], weight)


def _backward(ctx: Any, grad_total: Tensor, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
    grad, sums = _add_norm_backward(grad_total, grad_normed, *ctx.saved_tensors, ctx.eps)
    needed = ctx.needs_input_grad
    grad_weight, grad_bias = sums.sum(0).to(grad.dtype).unbind() if needed[2] or needed[3] else (None, None)
    return grad, grad, grad_weight, grad_bias if needed[3] else None, None


_add_norm.differentiate(_backward, _save)

_rms_norm = Op(
    __package__,
    "rms_norm(Tensor x, Tensor weight, float eps) -> Tensor",
    lambda x, weight, eps: _check(x, x, weight, None, eps),
    lambda x, *_: x.new_empty(x.shape),
    reference.rms_norm,
    cast_to_widest,
)
_rms_norm_backward = Op(
    __package__,
    "rms_norm_backward(Tensor grad, Tensor x, Tensor weight, float eps) -> (Tensor, Tensor)",
    lambda grad, *rest: _check_backward(grad, grad, *rest),
    _allocate_backward,
)


def _save_rms(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _backward_rms(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        return reference_grads(rms_norm, (*ctx.saved_tensors, ctx.eps), ctx.needs_input_grad, grad)
    grad, sums = _rms_norm_backward(grad, *ctx.saved_tensors, ctx.eps)
    return grad, sums[:, 0].sum(0).to(grad.dtype) if ctx.needs_input_grad[1] else None, None


_rms_norm.differentiate(_backward_rms, _save_rms)
