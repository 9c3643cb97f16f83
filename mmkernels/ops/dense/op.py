"""`linear` picks the fastest CPU GEMM. `dense_qkv` is three separate weights in one launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.dense import reference
from mmkernels.runtime import backends, gemm
from mmkernels.runtime.casts import autocast_dtype, cast_down
from mmkernels.runtime.checks import check_rows, check_tensor
from mmkernels.runtime.private_torch import is_any_autocast_enabled
from mmkernels.runtime.registry import Op

_SMALL_WEIGHT = 2**16
_SMALL_WORK = 2**19  # multiplications; below this, the cost of a call is all that counts
_SMALL_COMPILED_WEIGHT, _SMALL_COMPILED_WORK = 2**18, 2**24


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``torch.nn.functional.linear``, by another CPU GEMM where that is faster."""
    if not x.is_cpu or _is_small(x, weight) or not _is_ordinary(x, weight):
        return torch.nn.functional.linear(x, weight, bias)
    if takes_kernel(x, weight) or _is_emulated(x):
        return fused_linear(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def takes_kernel(x: Tensor, weight: Tensor) -> bool:
    dtype = (is_any_autocast_enabled() and autocast_dtype(x)) or x.dtype
    return gemm.takes_kernel(x.numel() // weight.shape[1], weight, dtype)


def _is_emulated(x: Tensor) -> bool:
    """Whether the product is in a type that this CPU has no instructions for, and gains from running in fp32."""
    is_native = (autocast_dtype(x) or x.dtype) in gemm.NATIVE_DTYPES
    return not is_native and (torch.compiler.is_compiling() or x.numel() > gemm.FEW_ROWS * x.shape[-1])


def _is_ordinary(x: Tensor, weight: Tensor) -> bool:
    return (
        type(x) is Tensor and x.layout is torch.strided and not x.is_nested and weight.dim() == 2 and weight.numel() > 0
    )


def is_for_inductor(x: Tensor, weight: Tensor) -> bool:
    """Whether compiled code does best with torch's own product. It reaches an op only through the dispatcher, which
    costs more than a small fp32 product. torch's 16-bit products cost more still."""
    if not x.is_cpu:
        return True
    is_light = x.dtype is torch.float32 and backends.is_left_to_inductor(weight, _SMALL_COMPILED_WEIGHT)
    return is_light and backends.is_left_to_inductor(x, _SMALL_COMPILED_WORK // max(weight.shape[0], 1))


def _is_small(x: Tensor, weight: Tensor) -> bool:
    """Whether torch's cheaper call wins."""
    if torch.compiler.is_compiling():
        return is_for_inductor(x, weight)
    return x.dtype is torch.float32 and weight.numel() < _SMALL_WEIGHT and x.numel() * weight.shape[0] < _SMALL_WORK


def linear_grads(grad: Tensor, x: Tensor | None, weight: Tensor, needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Of the input, the weight and the bias. Only the weight's needs `x`."""
    rows = grad.reshape(-1, grad.shape[-1])
    return (
        linear(grad, weight.T) if needed[0] else None,
        linear(rows.T, x.reshape(-1, x.shape[-1]).T) if x is not None and needed[1] else None,
        rows.sum(0) if needed[2] else None,
    )


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    return linear_grads(grad, x, weight, ctx.needs_input_grad)


def dense_qkv(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """Three linear layers on one ``[B, T, K]`` input. On a GPU this is always our kernel; see `routes`."""
    if x.is_cpu and (is_for_inductor(x, weights[0]) or not takes_kernel(x, weights[0])):
        return [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return fused_qkv(x, weights[0], biases[0], weights[1], biases[1], weights[2], biases[2])


def check_layer(x: Tensor, weight: Tensor, bias: Tensor | None, name: str = "") -> None:
    check_rows("x", x)
    check_tensor(f"the {name}weight", weight, ("N", x.shape[-1]), x)
    if weight.shape[0] == 0:
        raise ValueError(f"the {name}weight must have at least one row, got shape {list(weight.shape)}")
    if bias is not None:
        check_tensor(f"the {name}bias", bias, weight.shape[:1], x)


fused_linear = Op(
    __package__,
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    check_layer,
    lambda x, weight, _: x.new_empty(*x.shape[:-1], weight.shape[0]),
    torch.nn.functional.linear,
    cast_down,
)
fused_linear.differentiate(_linear_backward, _save_linear)


def _check(x: Tensor, *parameters: Any) -> None:
    check_tensor("x", x, ("B", "T", "K"))
    for name, weight, bias in zip("qkv", parameters[::2], parameters[1::2], strict=True):
        check_layer(x, weight, bias, f"{name} ")


fused_qkv = Op(
    __package__,
    "dense_qkv(Tensor x, " + ", ".join(f"Tensor {name}_weight, Tensor? {name}_bias" for name in "qkv") + ")"
    " -> (Tensor, Tensor, Tensor)",
    _check,
    lambda x, *parameters: tuple(x.new_empty(*x.shape[:2], weight.shape[0]) for weight in parameters[::2]),
    reference.dense_qkv,
    cast_down,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weights = inputs[0], inputs[1::2]
    ctx.save_for_backward(x if any(weight.requires_grad for weight in weights) else None, *weights)


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    x, *weights = ctx.saved_tensors
    needed, total = ctx.needs_input_grad, None
    results: list[Tensor | None] = []
    for i, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
        if needed[0] and (total is None or grad.is_cpu):
            total = linear(grad, weight.T) if total is None else total + linear(grad, weight.T)
        elif total is not None:  # cuBLAS adds as it goes
            total = total.flatten(0, 1).addmm(grad.flatten(0, 1), weight).view_as(total)
        results += linear_grads(grad, x, weight, (False, *needed[1 + 2 * i : 3 + 2 * i]))[1:]
    return total, *results


fused_qkv.differentiate(_backward, _save)
