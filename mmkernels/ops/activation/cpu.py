from torch import Tensor

from mmkernels.ops.activation.reference import KINDS
from mmkernels.runtime import native
from mmkernels.runtime.native import rows


def bias_activation(x: Tensor, bias: Tensor | None, kind: str, out: Tensor) -> None:
    native.call("activate", rows(x), bias, None, KINDS.index(kind), rows(out))


def bias_activation_backward(grad: Tensor, x: Tensor, bias: Tensor | None, kind: str, out: Tensor) -> None:
    native.call("activate", rows(x), bias, rows(grad), KINDS.index(kind), rows(out))
