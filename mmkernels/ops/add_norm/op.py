from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.add_norm import reference
from mmkernels.runtime.casts import cast_down, cast_to_widest, check_one_dtype, dtypes_beside, mixes_dtypes
from mmkernels.runtime.checks import check_limit, check_rows, check_tensor
from mmkernels.runtime.registry import Op, reference_grads

MAX_CHANNELS = 32768  # a GPU program holds one whole row
_MAX_GROUPS = 1024


def add_layer_norm(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """``x + update`` and its LayerNorm over the last dimension, in one pass."""
    check_one_dtype(x, update=update, weight=weight, bias=bias)
    return _add_norm(x, update, weight, bias, float(eps))


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """Llama's RMSNorm over the last dimension, in one pass. For backward it keeps only `x`."""
    check_one_dtype(x, weight=weight)
    return _rms_norm(x, weight, float(eps))


def cast_for_norm(dtype: torch.dtype, args: Sequence[Any]) -> Sequence[Any]:
    """CUDA autocast runs layer_norm in fp32; CPU autocast leaves it alone."""
    return cast_down(torch.float32, args) if args[0].is_cuda else cast_to_widest(dtype, args)


def _cast(dtype: torch.dtype, args: Sequence[Any]) -> Sequence[Any]:
    x, update, weight, *rest = args
    if not mixes_dtypes(x):
        return cast_to_widest(dtype, args)
    return x, update, *cast_down(torch.float32, (weight,)), *rest  # an fp32 weight gives an fp32 result


def _check_rms(x: Tensor, weight: Tensor, eps: float) -> None:
    check_rows("x", x)
    check_limit("the number of channels", x.shape[-1], MAX_CHANNELS)
    check_tensor("weight", weight, x.shape[-1:], x, dtypes_beside(x))


def _check(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> None:
    check_rows("x", x)
    check_tensor("update", update, x.shape, x, dtypes_beside(x))
    _check_rms(x, weight, eps)
    if bias is not None:
        check_tensor("bias", bias, x.shape[-1:], x, dtypes_beside(x))


def _check_backward(
    grad_normed: Tensor, grad_total: Tensor | None, total: Tensor, weight: Tensor, eps: float, parameters: int
) -> None:
    _check_rms(total, weight, eps)
    check_tensor("grad_normed", grad_normed, total.shape, total, dtypes_beside(total))
    if grad_total is not None:
        check_tensor("grad_total", grad_total, total.shape, total)
    if not 0 <= parameters <= 2:
        raise ValueError(f"parameters must be 0, 1 or 2, got {parameters}")


def _promoted(x: Tensor, other: Tensor) -> Tensor:
    dtype = x.dtype if other.dtype is x.dtype else torch.promote_types(x.dtype, other.dtype)
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def _allocate(x: Tensor, update: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    total = _promoted(x, update)
    return total, _promoted(total, weight)


def _allocate_backward(total: Tensor, weight: Tensor, parameters: int) -> list[Tensor]:
    return [total.new_empty(total.shape), *[weight.new_empty(weight.shape) for _ in range(parameters)]]


def group_sums(total: Tensor) -> Tensor:
    """Room for the weight's and the bias's gradient over each of several groups of rows."""
    groups = min(total.numel() // total.shape[-1] // 16 + 2, _MAX_GROUPS)
    return total.new_empty(groups, 2, total.shape[-1], dtype=torch.float32)


_add_norm = Op(
    __package__,
    "add_layer_norm(Tensor x, Tensor update, Tensor weight, Tensor? bias, float eps) -> (Tensor, Tensor)",
    _check,
    _allocate,
    reference.add_layer_norm,
    _cast,
)
# Returns the gradient of x and update alike, and then that of as many `parameters`: the weight, and the bias.
_add_norm_backward = Op(
    __package__,
    "add_layer_norm_backward(Tensor grad_normed, Tensor? grad_total, Tensor total, Tensor weight, float eps,"
    " int parameters) -> Tensor[]",
    _check_backward,
    lambda grad_normed, grad_total, total, weight, eps, parameters: _allocate_backward(total, weight, parameters),
)


def add_norm_grads(
    grad_total: Tensor | None,
    grad_normed: Tensor | None,
    total: Tensor,
    weight: Tensor,
    eps: float,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Of `x` and `update` alike, of the weight and of the bias. An output that was not used has no gradient."""
    if grad_normed is None:
        return grad_total, None, None
    grads = _add_norm_backward(grad_normed, grad_total, total, weight, eps, 2 if for_bias else int(for_weight))
    return grads[0], grads[1] if for_weight else None, grads[2] if for_bias else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, weight, _, ctx.eps = inputs
    ctx.save_for_backward(output[0], weight)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_total: Tensor | None, grad_normed: Tensor | None) -> tuple[Tensor | None, ...]:
    (total, weight), (_, _, for_weight, for_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
    grad, grad_weight, grad_bias = add_norm_grads(grad_total, grad_normed, total, weight, ctx.eps, for_weight, for_bias)
    return grad, grad, grad_weight, grad_bias, None


_add_norm.differentiate(_backward, _save)

_rms_norm = Op(
    __package__,
    "rms_norm(Tensor x, Tensor weight, float eps) -> Tensor",
    _check_rms,
    lambda x, weight, eps: _promoted(x, weight),
    reference.rms_norm,
    lambda dtype, args: args if mixes_dtypes(args[0]) else cast_to_widest(dtype, args),
)
_rms_norm_backward = Op(
    __package__,
    "rms_norm_backward(Tensor grad, Tensor x, Tensor weight, float eps, bool for_weight) -> Tensor[]",
    lambda grad, *rest: _check_backward(grad, None, *rest),
    lambda grad, x, weight, eps, for_weight: _allocate_backward(x, weight, for_weight),
)


def rms_norm_grads(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, for_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Of `x` and of the weight."""
    grads = _rms_norm_backward(grad, x, weight, eps, for_weight)
    return grads[0], grads[1] if for_weight else None


def _save_rms(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _backward_rms(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    if torch.is_grad_enabled():
        return reference_grads(_rms_norm, (x, weight, ctx.eps), ctx.needs_input_grad, grad)
    return *rms_norm_grads(grad, x, weight, ctx.eps, ctx.needs_input_grad[1]), None


_rms_norm.differentiate(_backward_rms, _save_rms)
