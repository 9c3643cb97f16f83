from torch import Tensor

from mmkernels.ops.activation.reference import KINDS
from mmkernels.runtime import native


def bias_activation(x: Tensor, bias: Tensor | None, kind: str, out: Tensor) -> None:
    native.call("activate", x, bias, None, None, KINDS.index(kind), out, None)


def bias_activation_backward(grad: Tensor, x: Tensor, bias: Tensor | None, kind: str, out: Tensor) -> None:
    native.call("activate", x, bias, None, grad, KINDS.index(kind), out, None)


def gated_activation(x: Tensor, up: Tensor, kind: str, out: Tensor) -> None:
    native.call("activate", x, None, up, None, KINDS.index(kind), out, None)


def gated_activation_backward(grad: Tensor, x: Tensor, up: Tensor, kind: str, out: Tensor, grad_up: Tensor) -> None:
    native.call("activate", x, None, up, grad, KINDS.index(kind), out, grad_up)
