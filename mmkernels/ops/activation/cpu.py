from torch import Tensor

from mmkernels.ops.activation.reference import KINDS
from mmkernels.runtime import native


def bias_activation(x: Tensor, bias: Tensor | None, kind: str, out: Tensor) -> None:
    native.call("activate", x, bias, None, KINDS.index(kind), out)


def bias_activation_backward(grad: Tensor, x: Tensor, bias: Tensor | None, kind: str, out: Tensor) -> None:
    native.call("activate", x, bias, grad, KINDS.index(kind), out)
