from torch import Tensor

from mmkernels.runtime import gemm, native


def low_rank_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    kept: Tensor | None,
    scale: float,
    out: Tensor,
    hidden: Tensor,
) -> None:
    native.call("low_rank_down", x, kept, down, scale, hidden)
    gemm.project(x, (weight,), (bias,), (out,))
    native.call("low_rank_up", hidden, up, None, out)


def low_rank_linear_backward(
    grad: Tensor,
    hidden: Tensor,
    x: Tensor,
    weight: Tensor,
    down: Tensor,
    up: Tensor,
    kept: Tensor | None,
    scale: float,
    for_x: bool,
    grad_x: Tensor,
    grad_down: Tensor,
    grad_up_transposed: Tensor,
) -> None:
    grad, grad_hidden = grad.contiguous(), hidden.new_empty(hidden.shape)
    native.call("low_rank_down", grad, None, up.T, scale, grad_hidden)
    native.call("low_rank_grad", hidden, grad, None, grad_up_transposed)
    native.call("low_rank_grad", grad_hidden, x, kept, grad_down)
    if for_x:
        gemm.project(grad, (weight.T,), (None,), (grad_x,))
        native.call("low_rank_up", grad_hidden, down.T, kept, grad_x)
