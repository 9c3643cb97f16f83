from typing import Any

from torch import Tensor

from mmkernels.ops.activation import kernels
from mmkernels.runtime import gpu

_BLOCK = 2048


def _activate(x: Tensor, bias: Any, up: Any, grad: Any, kind: str, out: Tensor, grad_up: Any) -> None:
    width = x.shape[-1]
    cols = min(gpu.power_of_two(width), 256)
    rows, block_rows = x.numel() // width, _BLOCK // cols
    programs = gpu.ceil_div(rows, block_rows) * gpu.ceil_div(width, cols)
    arguments = gpu.contiguous(x, bias, up, grad, out, grad_up, rows)
    gpu.launch(kernels.activate, programs, x, *arguments, KIND=kind, WIDTH=width, ROWS=block_rows, COLS=cols)


def bias_activation(x: Tensor, bias: Tensor | None, kind: str, out: Tensor) -> None:
    _activate(x, bias, None, None, kind, out, None)


def bias_activation_backward(grad: Tensor, x: Tensor, bias: Tensor | None, kind: str, out: Tensor) -> None:
    _activate(x, bias, None, grad, kind, out, None)


def gated_activation(x: Tensor, up: Tensor, kind: str, out: Tensor) -> None:
    _activate(x, None, up, None, kind, out, None)


def gated_activation_backward(grad: Tensor, x: Tensor, up: Tensor, kind: str, out: Tensor, grad_up: Tensor) -> None:
    _activate(x, None, up, grad, kind, out, grad_up)
