"""It has no GPU kernel. On a CPU it spares an adapter its casts, its scaling and its sums, each a pass over memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.dense.op import check_layer, linear_grads
from mmkernels.ops.low_rank import reference
from mmkernels.runtime.casts import cast_down
from mmkernels.runtime.checks import check_tensor
from mmkernels.runtime.registry import Op, reference_grads


def low_rank_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, kept: Tensor | None, scale: float
) -> Tensor:
    """``linear(x, weight, bias) + scale * (x * kept) @ down.T @ up.T``, in the dtype of `x`.

    Args:
        x: ``[..., K]``, on the CPU.
        weight: ``[N, K]``.
        bias: ``[N]``.
        down: ``[R, K]``. The adapter's products are in fp32, whatever dtype its two factors have.
        up: ``[N, R]``.
        kept: dropout's zeros and ones, in the shape and dtype of `x`. It gets no gradient.
        scale: of the adapter's result.
    """
    dtype = _adapter_dtype(x)
    return _low_rank(x, weight, bias, down.to(dtype), up.to(dtype), kept, scale)[0]


def _adapter_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def _check(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, kept: Tensor | None, scale: float
) -> None:
    check_layer(x, weight, bias)
    if x.is_cuda:
        raise ValueError(f"low_rank_linear takes CPU tensors, got {x.device}")
    check_tensor("down", down, ("R", x.shape[-1]), x, (_adapter_dtype(x),))
    check_tensor("up", up, (weight.shape[0], down.shape[0]), down)
    if down.shape[0] == 0:
        raise ValueError(f"down must have at least one row, got shape {list(down.shape)}")
    if kept is not None:
        check_tensor("kept", kept, x.shape, x)


def _check_backward(
    grad: Tensor, hidden: Tensor, x: Tensor, weight: Tensor, down: Tensor, up: Tensor, kept: Any, scale: float, _: bool
) -> None:
    _check(x, weight, None, down, up, kept, scale)
    check_tensor("grad", grad, (*x.shape[:-1], weight.shape[0]), x)
    check_tensor("hidden", hidden, (*x.shape[:-1], down.shape[0]), down)


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(*x.shape[:-1], weight.shape[0]), down.new_empty(*x.shape[:-1], down.shape[0])


def _allocate_backward(
    grad: Tensor, hidden: Tensor, x: Tensor, weight: Tensor, down: Tensor, up: Tensor, kept: Any, _: float, for_x: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape if for_x else (0,)), down.new_empty(down.shape), up.new_empty(up.T.shape)


def _cast(dtype: torch.dtype, args: Sequence[Any]) -> list[Any]:
    x, weight, bias, down, up, kept, scale = args
    x, weight, bias, kept = cast_down(dtype, (x, weight, bias, kept))
    return [x, weight, bias, down, up, kept, scale]


_ADAPTER = "Tensor down, Tensor up, Tensor? kept, float scale"
_low_rank = Op(
    __package__,
    f"low_rank_linear(Tensor x, Tensor weight, Tensor? bias, {_ADAPTER}) -> (Tensor, Tensor)",
    _check,
    _allocate,
    lambda *args: (reference.low_rank_linear(*args), None),
    _cast,
)
_low_rank_backward = Op(
    __package__,
    f"low_rank_linear_backward(Tensor grad, Tensor hidden, Tensor x, Tensor weight, {_ADAPTER}, bool for_x)"
    " -> (Tensor, Tensor, Tensor)",
    _check_backward,
    _allocate_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, bias, down, up, kept, hidden), needed = ctx.saved_tensors, ctx.needs_input_grad
    if torch.is_grad_enabled():
        return reference_grads(reference.low_rank_linear, (x, weight, bias, down, up, kept, ctx.scale), needed, grad)
    grad_x, grad_down, grad_up = _low_rank_backward(grad, hidden, x, weight, down, up, kept, ctx.scale, needed[0])
    of_base = linear_grads(grad, x, weight, (False, *needed[1:3]))[1:]
    return grad_x if needed[0] else None, *of_base, grad_down, grad_up.T, None, None


_low_rank.differentiate(_backward, _save)
