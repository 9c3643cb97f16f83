from torch import Tensor

from mmkernels.runtime.checks import check_values


def prefix_rows(views: int, prefix: Tensor, view_index: Tensor | None) -> Tensor:
    """`prefix` as the kernels index it: by a checked `view_index`, or else by view."""
    if view_index is None:
        return prefix.expand(views, -1, -1)
    rows = len(prefix)
    check_values(((view_index >= 0) & (view_index < rows)).all(), f"view_index must be in [0, {rows}), prefix's rows")
    return prefix
