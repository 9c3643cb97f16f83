from typing import Any

from torch import Tensor

from mmkernels.ops.add_norm.op import group_sums
from mmkernels.runtime import native


def add_layer_norm(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, total: Tensor, normed: Tensor
) -> None:
    native.call("add_norm_forward", x, update, weight, bias, eps, True, total, normed)


def add_layer_norm_backward(
    grad_normed: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    weight: Tensor,
    eps: float,
    parameters: int,
    grad: Tensor,
    *parameter_grads: Tensor,
    centers: bool = True,
) -> None:
    sums = group_sums(total)
    native.call("add_norm_backward", grad_total, grad_normed, total, weight, eps, centers, grad, sums)
    for index, target in enumerate(parameter_grads):
        target.copy_(sums[:, index].sum(0))


def rms_norm(x: Tensor, weight: Tensor, eps: float, normed: Tensor) -> None:
    native.call("add_norm_forward", x, None, weight, None, eps, False, None, normed)


def rms_norm_backward(grad: Tensor, *rest: Any) -> None:
    add_layer_norm_backward(grad, None, *rest, centers=False)
