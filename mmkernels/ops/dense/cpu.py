from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.runtime import gemm, native

_MANY_ROWS = 600  # from here on, torch's fp32 GEMM is a few percent ahead of the kernel


def _project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    count = x.numel() // x.shape[-1]
    if gemm.takes_kernel(count, weights[0].numel()) and (x.dtype is not torch.float32 or count <= _MANY_ROWS):
        return native.call("project", x, None, None, weights, biases, None, None, outputs)
    rows = x.reshape(count, -1).to(gemm.product_dtype(x.dtype, count))
    for weight, bias, output in zip(weights, biases, outputs, strict=True):
        gemm.library_linear_into(output.view(count, -1), rows, weight, bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    _project(x, (weight,), (bias,), (out,))


def dense_qkv(x: Tensor, *rest: Any) -> None:
    _project(x, rest[:6:2], rest[1:6:2], rest[6:])
