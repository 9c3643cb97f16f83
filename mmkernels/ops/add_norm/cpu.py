from torch import Tensor

from mmkernels.runtime import native
from mmkernels.runtime.native import rows


def add_layer_norm(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, total: Tensor, normed: Tensor
) -> None:
    native.call("add_norm_forward", rows(x), rows(update), weight, bias, eps, rows(total), rows(normed))


def add_layer_norm_backward(
    grad_total: Tensor, grad_normed: Tensor, total: Tensor, weight: Tensor, eps: float, grad: Tensor, sums: Tensor
) -> None:
    native.call("add_norm_backward", rows(grad_total), rows(grad_normed), rows(total), weight, eps, rows(grad), sums)
