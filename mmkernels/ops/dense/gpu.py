from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.routed.arguments import Projection
from mmkernels.ops.routed.gpu import project


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """For graphs traced on a CPU. Eager GPU code calls torch's linear itself."""
    out.copy_(torch.nn.functional.linear(x, weight, bias))


def dense_qkv(x: Tensor, *rest: Any) -> None:
    """The routed kernel with no plan."""
    pairs = zip(rest[:6:2], rest[1:6:2], strict=True)
    project(x, None, None, [Projection(weight, weight, bias, None) for weight, bias in pairs], rest[6:])
