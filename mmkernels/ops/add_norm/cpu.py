from torch import Tensor

from mmkernels.runtime import native


def add_layer_norm(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, total: Tensor, normed: Tensor
) -> None:
    native.call("add_norm_forward", x, update, weight, bias, eps, True, total, normed)


def add_layer_norm_backward(
    grad_total: Tensor, grad_normed: Tensor, total: Tensor, weight: Tensor, eps: float, grad: Tensor, sums: Tensor
) -> None:
    native.call("add_norm_backward", grad_total, grad_normed, total, weight, eps, True, grad, sums)


def rms_norm(x: Tensor, weight: Tensor, eps: float, normed: Tensor) -> None:
    native.call("add_norm_forward", x, None, weight, None, eps, False, None, normed)


def rms_norm_backward(grad_normed: Tensor, x: Tensor, weight: Tensor, eps: float, grad: Tensor, sums: Tensor) -> None:
    native.call("add_norm_backward", None, grad_normed, x, weight, eps, False, grad, sums)
