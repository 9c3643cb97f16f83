from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmkernels.ops.merge import reference
from mmkernels.ops.merge.geometry import as_window, count_cells, count_tokens, pairs
from mmkernels.runtime.checks import as_int, as_pair, check_limit, check_tensor
from mmkernels.runtime.registry import Op

Sizes = Sequence[int]


def window_merge(x: Tensor, grid: Sizes, window: int | Sizes, *, prefix: int = 0) -> Tensor:
    """Average each window of a token grid.

    `x` is ``[B, prefix + H*W, C]`` and `grid` is ``(H, W)``. The prefix tokens are skipped. Returns a contiguous
    ``[B, ceil(H/wh) * ceil(W/ww), C]``; an edge window averages only its real cells.
    """
    return _merge(x, as_pair("grid", grid), as_window(window), as_int("prefix", prefix))


def window_merge_packed(x: Tensor, grids: Sequence[Sizes] | Tensor, window: int | Sizes) -> Tensor:
    """`window_merge` for grids of different sizes, one after another in `x`, ``[sum(H*W), C]``."""
    listed = grids.tolist() if isinstance(grids, Tensor) else grids
    return _merge_packed(
        x, tuple([size for grid in listed for size in as_pair("each of grids", grid)]), as_window(window)
    )


def _check_geometry(sizes: Sizes, window: Sizes, prefix: int) -> None:
    as_window(window)
    if prefix < 0:
        raise ValueError(f"prefix must be at least 0, got {prefix}")
    for height, width in pairs(sizes):
        if height < 1 or width < 1:
            raise ValueError(f"a grid must be at least 1 x 1, got {height} x {width}")
        check_limit("the number of cells in one grid", height * width)


def _check_channels(x: Tensor) -> None:
    check_limit("the number of channels", x.shape[-1])


def _check_merge(x: Tensor, grid: Sizes, window: Sizes, prefix: int) -> None:
    check_tensor("x", x, ("B", "prefix + H*W", "C"))
    _check_channels(x)
    _check_geometry(as_pair("grid", grid), window, prefix)
    if x.shape[1] != prefix + grid[0] * grid[1]:
        raise ValueError(
            f"x has {x.shape[1]} tokens, but grid {grid[0]} x {grid[1]} with prefix {prefix} "
            f"needs {prefix + grid[0] * grid[1]}"
        )


def _check_packed(x: Tensor, sizes: Sizes, window: Sizes) -> None:
    check_tensor("x", x, ("sum(H*W)", "C"))
    _check_channels(x)
    _check_geometry(sizes, window, 0)
    if x.shape[0] != count_cells(sizes):
        raise ValueError(f"x has {x.shape[0]} tokens, but the grids need {count_cells(sizes)}")


def _check_backward(grad: Tensor, sizes: Sizes, window: Sizes, prefix: int) -> None:
    _check_geometry(sizes, window, prefix)
    check_tensor("grad", grad, ("B", count_tokens(sizes, window), "C"))
    _check_channels(grad)


_merge = Op(
    __package__,
    "window_merge(Tensor x, SymInt[] grid, SymInt[] window, SymInt prefix) -> Tensor",
    _check_merge,
    lambda x, grid, window, prefix: x.new_empty(x.shape[0], count_tokens(grid, window), x.shape[2]),
    reference.window_merge,
)
_merge_packed = Op(
    __package__,
    "window_merge_packed(Tensor x, SymInt[] grids, SymInt[] window) -> Tensor",
    _check_packed,
    lambda x, sizes, window: x.new_empty(count_tokens(sizes, window), x.shape[1]),
    lambda x, sizes, window: reference.window_merge_packed(x, pairs(sizes), window),
)
_merge_backward = Op(
    __package__,
    "window_merge_backward(Tensor grad, SymInt[] grids, SymInt[] window, SymInt prefix) -> Tensor",
    _check_backward,
    lambda grad, sizes, window, prefix: grad.new_empty(grad.shape[0], prefix + count_cells(sizes), grad.shape[2]),
)


def _save_geometry(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.geometry = inputs[1:]


_merge.differentiate(lambda ctx, grad: (_merge_backward(grad, *ctx.geometry), None, None, None), _save_geometry)
_merge_packed.differentiate(
    lambda ctx, grad: (_merge_backward(grad[None], *ctx.geometry, 0)[0], None, None), _save_geometry
)
