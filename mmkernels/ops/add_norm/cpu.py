from torch import Tensor

from mmkernels.runtime import native


def add_layer_norm(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, total: Tensor, normed: Tensor
) -> None:
    native.call("add_norm_forward", x, update, weight, bias, eps, total, normed)


def add_layer_norm_backward(
    grad_total: Tensor, grad_normed: Tensor, total: Tensor, weight: Tensor, eps: float, grad: Tensor, sums: Tensor
) -> None:
    native.call("add_norm_backward", grad_total, grad_normed, total, weight, eps, grad, sums)
