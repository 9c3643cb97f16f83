from typing import Any

from torch import Tensor

from mmkernels.runtime import native


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    native.call("project", x, None, None, (weight,), (bias,), None, None, (out,))


def dense_qkv(x: Tensor, *rest: Any) -> None:
    native.call("project", x, None, None, rest[:6:2], rest[1:6:2], None, None, rest[6:])
