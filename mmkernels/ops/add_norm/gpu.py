from typing import Any

from torch import Tensor

from mmkernels.ops.add_norm import kernels
from mmkernels.ops.add_norm.op import group_sums
from mmkernels.runtime import gpu

_STRIP = 16  # columns; narrow, so that a few thousand channels make enough programs


def row_options(channels: int) -> dict[str, int]:
    """For kernels whose program holds one row: 16 bytes a thread in 16-bit types."""
    block = gpu.power_of_two(channels)
    return {"CHANNELS": channels, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


def add_layer_norm(x: Tensor, *rest: Any, centers: bool = True) -> None:
    channels, arguments = x.shape[-1], gpu.contiguous(x, *rest)
    gpu.launch(kernels.add_norm_forward, x.numel() // channels, x, *arguments, CENTERS=centers, **row_options(channels))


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
    channels = grad.shape[-1]
    rows, sums = grad.numel() // channels, group_sums(total) if parameters else None
    groups = rows if sums is None else len(sums)
    arguments = gpu.contiguous(grad_total, grad_normed, total, weight, eps, grad, sums, rows)
    gpu.launch(kernels.add_norm_backward, groups, grad, *arguments, CENTERS=centers, **row_options(channels))
    if sums is not None:
        strips = gpu.ceil_div(channels, _STRIP)
        gpu.launch(kernels.sum_groups, strips, grad, sums, groups, parameter_grads, CHANNELS=channels, STRIP=_STRIP)


def rms_norm(x: Tensor, weight: Tensor, eps: float, normed: Tensor) -> None:
    add_layer_norm(x, None, weight, None, eps, None, normed, centers=False)


def rms_norm_backward(grad: Tensor, *rest: Any) -> None:
    add_layer_norm_backward(grad, None, *rest, centers=False)
