from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.runtime import native

_MANY_ROWS = 600  # from here on, torch's fp32 GEMM is a few percent ahead of the kernel


def _project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    if x.dtype is not torch.float32 or x.numel() <= _MANY_ROWS * x.shape[-1]:
        return native.call("project", x, None, None, weights, biases, None, None, outputs)
    rows = x.flatten(0, -2)
    for weight, bias, output in zip(weights, biases, outputs, strict=True):
        out = output.flatten(0, -2)
        torch.mm(rows, weight.T, out=out) if bias is None else torch.addmm(bias, rows, weight.T, out=out)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    _project(x, (weight,), (bias,), (out,))


def dense_qkv(x: Tensor, *rest: Any) -> None:
    _project(x, rest[:6:2], rest[1:6:2], rest[6:])
