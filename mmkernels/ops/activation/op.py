from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.activation import reference
from mmkernels.runtime.casts import cast_down, cast_to_widest, check_one_dtype, dtypes_beside, mixes_dtypes
from mmkernels.runtime.checks import check_rows, check_tensor
from mmkernels.runtime.registry import Op, reference_grads


def bias_activation(x: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    """``activation(x + bias)`` in one pass; `kind` is "gelu", "gelu_tanh", "quick_gelu" or "silu"."""
    check_one_dtype(x, bias=bias)
    return _activation(x, bias, kind)


def gated_activation(x: Tensor, up: Tensor, kind: str) -> Tensor:
    """``activation(x) * up`` in one pass: SwiGLU for "silu", and GeGLU for the other kinds."""
    return _gated(x, up, kind)


def activate(x: Tensor, bias: Tensor | None, up: Tensor | None, kind: str, owns_x: bool = False) -> Tensor:
    """Either of the two above. With `owns_x`, inference may overwrite `x`."""
    op, other = (_activation, bias) if up is None else (_gated, up)
    return op.overwrite(x, other, kind) if owns_x else op(x, other, kind)


def _check(x: Tensor, bias: Tensor | None, kind: str) -> None:
    check_rows("x", x)
    if bias is not None:
        check_tensor("bias", bias, x.shape[-1:], x, dtypes_beside(x))
    if kind not in reference.KINDS:
        raise ValueError(f"kind must be one of {', '.join(reference.KINDS)}, got {kind!r}")


def _check_backward(grad: Tensor, x: Tensor, bias: Tensor | None, kind: str) -> None:
    _check(x, bias, kind)
    check_tensor("grad", grad, x.shape, x)


def _check_gated(x: Tensor, up: Tensor, kind: str) -> None:
    _check(x, None, kind)
    check_tensor("up", up, x.shape, x)


def _check_gated_backward(grad: Tensor, x: Tensor, up: Tensor, kind: str) -> None:
    _check_gated(x, up, kind)
    check_tensor("grad", grad, x.shape, x)


_activation = Op(
    __package__,
    "bias_activation(Tensor x, Tensor? bias, str kind) -> Tensor",
    _check,
    lambda x, *_: x.new_empty(x.shape),
    reference.bias_activation,
    # The bias joins the product that x came from.
    lambda dtype, args: args if mixes_dtypes(args[0]) else cast_down(args[0].dtype, args),
)
_activation_backward = Op(
    __package__,
    "bias_activation_backward(Tensor grad, Tensor x, Tensor? bias, str kind) -> Tensor",
    _check_backward,
    lambda grad, *_: grad.new_empty(grad.shape),
)
_gated = Op(
    __package__,
    "gated_activation(Tensor x, Tensor up, str kind) -> Tensor",
    _check_gated,
    lambda x, *_: x.new_empty(x.shape),
    reference.gated_activation,
    cast_to_widest,
)
_gated_backward = Op(
    __package__,
    "gated_activation_backward(Tensor grad, Tensor x, Tensor up, str kind) -> (Tensor, Tensor)",
    _check_gated_backward,
    lambda grad, *_: (grad.new_empty(grad.shape), grad.new_empty(grad.shape)),
)


def activation_grads(
    grad: Tensor, x: Tensor, bias: Tensor | None, up: Tensor | None, kind: str, for_bias: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Of `x`, `bias` and `up`."""
    if up is not None:
        grad, grad_up = _gated_backward(grad, x, up, kind)
        return grad, None, grad_up
    grad = _activation_backward(grad, x, bias, kind)
    if bias is None or not for_bias:
        return grad, None, None
    return grad, grad.sum(tuple(range(grad.dim() - 1)), dtype=bias.dtype) if grad.dim() > 1 else grad, None


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, other, ctx.kind = inputs
    ctx.save_for_backward(x, other)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, bias = ctx.saved_tensors
    return activation_grads(grad, x, bias, None, ctx.kind, ctx.needs_input_grad[1])


def _backward_gated(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        return reference_grads(gated_activation, (*ctx.saved_tensors, ctx.kind), ctx.needs_input_grad, grad)
    return *_gated_backward(grad, *ctx.saved_tensors, ctx.kind), None


_activation.differentiate(_backward, _save)
_gated.differentiate(_backward_gated, _save)
