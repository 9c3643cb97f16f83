from torch import Tensor

from mmkernels.runtime import native


def angle_tables(batch: int, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return cos.float().expand(batch, -1, -1), sin.float().expand(batch, -1, -1)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, rotated: Tensor) -> None:
    tables = angle_tables(len(x), cos, sin)
    native.call("scatter_rows", x.flatten(0, 1), None, rotated.flatten(0, 1), *tables, transposed)
