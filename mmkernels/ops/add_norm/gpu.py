from typing import Any

from torch import Tensor

from mmkernels.ops.add_norm import kernels
from mmkernels.runtime import gpu


def row_options(channels: int) -> dict[str, int]:
    """For kernels whose program holds one row: 16 bytes a thread in 16-bit types."""
    block = gpu.power_of_two(channels)
    return {"CHANNELS": channels, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


def add_layer_norm(x: Tensor, *rest: Any, centers: bool = True) -> None:
    channels, arguments = x.shape[-1], gpu.contiguous(x, *rest)
    gpu.launch(kernels.add_norm_forward, x.numel() // channels, x, *arguments, CENTERS=centers, **row_options(channels))


def add_layer_norm_backward(grad_total: Tensor | None, grad: Tensor, *rest: Any, centers: bool = True) -> None:
    channels, groups = grad.shape[-1], len(rest[-1])
    arguments = gpu.contiguous(grad_total, grad, *rest, grad.numel() // channels)
    gpu.launch(kernels.add_norm_backward, groups, grad, *arguments, CENTERS=centers, **row_options(channels))


def rms_norm(x: Tensor, weight: Tensor, eps: float, normed: Tensor) -> None:
    add_layer_norm(x, None, weight, None, eps, None, normed, centers=False)


def rms_norm_backward(*args: Any) -> None:
    add_layer_norm_backward(None, *args, centers=False)
