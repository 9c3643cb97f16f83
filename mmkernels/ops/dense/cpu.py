from typing import Any

from torch import Tensor

from mmkernels.runtime import gemm


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    gemm.project(x, (weight,), (bias,), (out,))


def dense_qkv(x: Tensor, *rest: Any) -> None:
    gemm.project(x, rest[:6:2], rest[1:6:2], rest[6:])
