from typing import Any

from torch import Tensor

from mmkernels.ops.activation import reference
from mmkernels.runtime.checks import check_rows, check_tensor
from mmkernels.runtime.registry import Op, cast_down


def bias_activation(x: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    """``activation(x + bias)`` in one pass; `kind` is "gelu", "gelu_tanh" or "quick_gelu"."""
    return _activation(x, bias, kind)


def _check(x: Tensor, bias: Tensor | None, kind: str) -> None:
    check_rows("x", x)
    if bias is not None:
        check_tensor("bias", bias, x.shape[-1:], x)
    if kind not in reference.KINDS:
        raise ValueError(f"kind must be one of {', '.join(reference.KINDS)}, got {kind!r}")


def _check_backward(grad: Tensor, x: Tensor, bias: Tensor | None, kind: str) -> None:
    _check(x, bias, kind)
    check_tensor("grad", grad, x.shape, x)


_activation = Op(
    __package__,
    "bias_activation(Tensor x, Tensor? bias, str kind) -> Tensor",
    _check,
    lambda x, *_: x.new_empty(x.shape),
    reference.bias_activation,
    lambda dtype, args: cast_down(args[0].dtype, args),  # the bias joins the product that x came from
)
_activation_backward = Op(
    __package__,
    "bias_activation_backward(Tensor grad, Tensor x, Tensor? bias, str kind) -> Tensor",
    _check_backward,
    lambda grad, *_: grad.new_empty(grad.shape),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, ctx.kind = inputs
    ctx.save_for_backward(x, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad = _activation_backward(grad, *ctx.saved_tensors, ctx.kind)
    return grad, grad.sum_to_size(grad.shape[-1:]) if ctx.needs_input_grad[1] else None, None


_activation.differentiate(_backward, _save)
