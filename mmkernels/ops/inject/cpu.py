from typing import Any

from torch import Tensor

from mmkernels.ops.inject.rows import prefix_rows
from mmkernels.runtime import native


def inject_prefix(patches: Tensor, prefix: Tensor, position: Tensor, view_index: Tensor | None, *rest: Any) -> None:
    native.call("inject_forward", patches, prefix_rows(len(patches), prefix, view_index), position, view_index, *rest)


def inject_prefix_backward(
    grad: Tensor, patches: Tensor, prefix: Tensor, position: Tensor, view_index: Tensor | None, *rest: Any
) -> None:
    rows = prefix_rows(len(patches), prefix, view_index)
    native.call("inject_backward", grad, patches, rows, position, view_index, *rest)
