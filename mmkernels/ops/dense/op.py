"""`linear` picks torch's fastest CPU GEMM. `dense_qkv` is three separate weights in one GPU launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.dense import reference
from mmkernels.runtime import backends, gemm, gpu
from mmkernels.runtime.checks import check_rows, check_tensor
from mmkernels.runtime.registry import Op, autocast_dtype, cast_down

_LEAST_WORK = 2**19  # multiplications; below this the detour costs more than it saves


class _CpuLinear(torch.autograd.Function):
    """Library calls only, so torch.compile traces through it and its output needs no copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        product = linear if torch.is_grad_enabled() else _product
        return (
            product(grad, weight.T, None) if ctx.needs_input_grad[0] else None,
            product(grad.T, x.T, None) if ctx.needs_input_grad[1] else None,
            grad.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return gemm.linear(x.to(gemm.product_dtype(x.dtype, x.shape[0])), weight, bias).to(x.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``torch.nn.functional.linear``, by another of torch's CPU GEMMs where that is faster."""
    size = x.numel()
    if size > gemm.FEW_ROWS * x.shape[-1] and x.is_cpu and size * weight.shape[0] >= _LEAST_WORK:
        dtype = autocast_dtype(x)
        if gemm.beats_default(dtype or x.dtype) and (dtype or x.dtype == weight.dtype) and backends.use_kernels(x):
            x, weight, bias = cast_down(dtype or x.dtype, (x, weight, bias))
            product = _CpuLinear.apply if torch.is_grad_enabled() else _product
            return product(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], weight.shape[0])
    return torch.nn.functional.linear(x, weight, bias)


def dense_qkv(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """Three linear layers on one ``[B, T, K]`` input."""
    if x.is_cpu or gpu.prefers_library("dense_qkv", x, gpu.rows_class(x)):
        return [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return fused_qkv(x, *[tensor for pair in zip(weights, biases, strict=True) for tensor in pair])


def _check(x: Tensor, *parameters: Any) -> None:
    check_tensor("x", x, ("B", "T", "K"))
    check_rows("x", x)
    for name, weight, bias in zip("qkv", parameters[::2], parameters[1::2], strict=True):
        check_tensor(f"the {name} weight", weight, ("N", x.shape[2]), x)
        if weight.shape[0] == 0:
            raise ValueError(f"the {name} weight must have at least one row, got shape {list(weight.shape)}")
        if bias is not None:
            check_tensor(f"the {name} bias", bias, weight.shape[:1], x)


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
    needed, rows = ctx.needs_input_grad, [grad.flatten(0, 1) for grad in grads]
    results: list[Tensor | None] = [None]
    if needed[0]:
        total = (rows[0] @ weights[0]).addmm(rows[1], weights[1]).addmm(rows[2], weights[2])
        results[0] = total.unflatten(0, grads[0].shape[:2])
    for i, grad in enumerate(rows):
        results.append(grad.T @ x.flatten(0, 1) if needed[1 + 2 * i] else None)
        results.append(grad.sum(0) if needed[2 + 2 * i] else None)
    return tuple(results)


fused_qkv.differentiate(_backward, _save)
