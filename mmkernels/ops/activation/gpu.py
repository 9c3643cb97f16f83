from torch import Tensor

from mmkernels.ops.activation import kernels
from mmkernels.runtime import gpu

_BLOCK = 2048


def bias_activation_backward(grad: Tensor | None, x: Tensor, bias: Tensor | None, kind: str, out: Tensor) -> None:
    width = x.shape[-1]
    cols = min(gpu.power_of_two(width), 256)
    rows, block_rows = x.numel() // width, _BLOCK // cols
    programs = gpu.ceil_div(rows, block_rows) * gpu.ceil_div(width, cols)
    arguments = gpu.contiguous(x, bias, grad, out, rows)
    gpu.launch(kernels.activate, programs, x, *arguments, KIND=kind, WIDTH=width, ROWS=block_rows, COLS=cols)


def bias_activation(x: Tensor, bias: Tensor | None, kind: str, out: Tensor) -> None:
    bias_activation_backward(None, x, bias, kind, out)
