"""The second half of an MLP. For backward it keeps only what goes into the activation, and redoes that one pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.activation.op import activate, activation_grads
from mmkernels.ops.dense.op import linear, linear_grads
from mmkernels.runtime import backends
from mmkernels.runtime.casts import autocast_dtype, cast_down
from mmkernels.runtime.deferred import Deferred
from mmkernels.runtime.registry import reference_grads


def _compose(x: Tensor, bias: Any, up: Any, kind: str, weight: Tensor, out_bias: Tensor | None) -> Tensor:
    return linear(activate(x, bias, up, kind), weight, out_bias)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        x, bias, up, ctx.kind, weight, out_bias, deferred = args
        ctx.save_for_backward(x, bias, up, weight, out_bias)
        return deferred.result(partial(_compose, *args[:-1]), x, (*x.shape[:-1], len(weight)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, bias, up, weight, out_bias = ctx.saved_tensors
        needed = ctx.needs_input_grad[:-1]
        if torch.is_grad_enabled():
            return *reference_grads(_compose, (x, bias, up, ctx.kind, weight, out_bias), needed, grad), None
        inner, *outer = linear_grads(grad, activate(x, bias, up, ctx.kind), weight, (any(needed[:3]), *needed[4:]))
        before = (None,) * 3 if inner is None else activation_grads(inner, x, bias, up, ctx.kind, needed[1])
        return *before, None, *outer, None


def activated_linear(
    x: Tensor, bias: Tensor | None, up: Tensor | None, kind: str, weight: Tensor, out_bias: Tensor | None, owns_x: bool
) -> Tensor:
    """``linear(activate(x, bias, up, kind, owns_x), weight, out_bias)``."""
    # A frozen weight's layer keeps no input anyway, and torch.compile makes its own choice.
    keeps_input = weight.requires_grad and torch.is_grad_enabled()
    if not keeps_input or torch.compiler.is_compiling() or not backends.use_kernels(x):
        return linear(activate(x, bias, up, kind, owns_x), weight, out_bias)
    args: Any = (x, bias, up, kind, weight, out_bias)
    args, deferred = cast_down(dtype, args) if (dtype := autocast_dtype(x)) else args, Deferred()
    return deferred.finish(_Recomputed.apply(*args, deferred))
