from typing import Any

from torch import Tensor

from mmkernels.ops.inject.views import check_view_index
from mmkernels.runtime import native


def inject_prefix(patches: Tensor, prefix: Tensor, position: Tensor, view_index: Tensor | None, *rest: Any) -> None:
    check_view_index(prefix, view_index)
    native.call("inject_forward", patches, prefix, position, view_index, *rest)


def inject_prefix_backward(
    grad: Tensor, patches: Tensor, prefix: Tensor, position: Tensor, view_index: Tensor | None, *rest: Any
) -> None:
    check_view_index(prefix, view_index)
    native.call("inject_backward", grad, patches, prefix, position, view_index, *rest)
