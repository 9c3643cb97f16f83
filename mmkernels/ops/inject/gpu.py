from typing import Any

from torch import Tensor

from mmkernels.ops.add_norm.gpu import row_options
from mmkernels.ops.inject import kernels
from mmkernels.ops.inject.views import check_view_index
from mmkernels.runtime import gpu


def _launch(kernel: Any, programs: int, inputs: tuple[Any, ...], *rest: Any) -> None:
    patches, prefix, position, view_index, registers, weight = inputs
    views, count, channels = patches.shape
    check_view_index(prefix, view_index)
    patches, prefix = (
        gpu.dense_rows(patches),
        gpu.dense_rows(prefix.expand(views, -1, -1) if view_index is None else prefix),
    )
    register_count = 0 if registers is None else len(registers)
    gpu.launch(
        kernel,
        programs,
        patches,
        *(patches, patches.stride()[:2], prefix, prefix.stride()[:2], len(prefix), position.contiguous()),
        *gpu.contiguous(view_index, registers, weight),
        prefix.shape[1] + register_count + count,
        *rest,
        PREFIX=prefix.shape[1],
        REGISTERS=register_count,
        **row_options(channels),
    )


def inject_prefix(*args: Any) -> None:
    *inputs, bias, eps, tokens = args
    bias = None if bias is None else bias.contiguous()
    _launch(kernels.inject_forward, tokens.shape[0] * tokens.shape[1], tuple(inputs), bias, eps, tokens)


def inject_prefix_backward(grad: Tensor, *args: Any) -> None:
    grad = gpu.dense_rows(grad)
    _launch(kernels.inject_backward, grad.shape[1], args[:6], grad, grad.stride()[:2], len(grad), *args[6:])
