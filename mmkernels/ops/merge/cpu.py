from collections.abc import Sequence

from torch import Tensor

from mmkernels.ops.merge.geometry import layout
from mmkernels.runtime import native


def window_merge(x: Tensor, sizes: Sequence[int], window: Sequence[int], prefix: int, merged: Tensor) -> None:
    native.call("merge_forward", x, merged, *layout(sizes, window, prefix))


def window_merge_packed(x: Tensor, sizes: Sequence[int], window: Sequence[int], merged: Tensor) -> None:
    window_merge(x[None], sizes, window, 0, merged[None])


def window_merge_backward(
    grad: Tensor, sizes: Sequence[int], window: Sequence[int], prefix: int, grad_x: Tensor
) -> None:
    native.call("merge_backward", grad, grad_x, *layout(sizes, window, prefix))
