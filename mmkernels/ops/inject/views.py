from torch import Tensor

from mmkernels.runtime.checks import check_values


def check_view_index(prefix: Tensor, view_index: Tensor | None) -> None:
    if view_index is not None:
        rows = prefix.shape[0]
        valid = ((view_index >= 0) & (view_index < rows)).all()
        check_values(valid, f"view_index must be in [0, {rows}), prefix's rows")
