from torch import Tensor

from mmkernels.runtime import native


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, rotated: Tensor) -> None:
    native.call("scatter_rows", x, None, rotated, cos.float(), sin.float(), transposed)
