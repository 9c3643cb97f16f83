from typing import Any

from torch import Tensor

from mmkernels.ops.dense.op import linear


def dense_qkv(x: Tensor, *rest: Any) -> None:
    """For graphs traced on a GPU. Eager CPU code calls `linear` itself and saves the copies."""
    for weight, bias, output in zip(rest[:6:2], rest[1:6:2], rest[6:], strict=True):
        output.copy_(linear(x, weight, bias))
