from typing import Any

from torch import Tensor

from mmkernels.ops.routed.arguments import Projection
from mmkernels.ops.routed.gpu import project


def dense_qkv(x: Tensor, *rest: Any) -> None:
    """The routed kernel with no plan."""
    pairs = zip(rest[:6:2], rest[1:6:2], strict=True)
    project(x, None, None, [Projection(weight, weight, bias, None) for weight, bias in pairs], rest[6:])
