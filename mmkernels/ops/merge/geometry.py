"""Token counts, and the table of grids that csrc/window_geometry.h reads."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from mmkernels.runtime.checks import as_int, as_pair


class Layout(NamedTuple):
    runs: list[tuple[int, int, int, int]]  # first cell, first merged token, height, width
    window_height: int
    window_width: int


def as_window(window: Any) -> tuple[int, int]:
    if type(window) is int and window > 0:
        return window, window
    pair = as_pair("window", window) if hasattr(window, "__len__") else (as_int("window", window),) * 2
    if pair[0] < 1 or pair[1] < 1:
        raise ValueError(f"window must be at least 1, got {window}")
    return pair[0], pair[1]


def pairs(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Op schemas have no nested lists, so grids travel as height, width, height, width, ..."""
    return list(zip(sizes[::2], sizes[1::2], strict=True))


def merged_grid(grid: Sequence[int], window: Sequence[int]) -> tuple[int, int]:
    return (grid[0] + window[0] - 1) // window[0], (grid[1] + window[1] - 1) // window[1]


def count_cells(sizes: Sequence[int]) -> int:
    return sum([height * width for height, width in pairs(sizes)])


def count_tokens(sizes: Sequence[int], window: Sequence[int]) -> int:
    return sum([rows * cols for rows, cols in [merged_grid(grid, window) for grid in pairs(sizes)]])


def layout(sizes: Sequence[int], window: Sequence[int], prefix: int) -> Layout:
    return _layout(tuple(sizes), tuple(window), prefix)


@lru_cache(64)
def _layout(sizes: tuple[int, ...], window: tuple[int, ...], prefix: int) -> Layout:
    runs: list[tuple[int, int, int, int]] = []
    cell, token = prefix, 0
    for grid in pairs(sizes):
        if not runs or runs[-1][2:] != grid:
            runs.append((cell, token, *grid))
        rows, cols = merged_grid(grid, window)
        cell, token = cell + grid[0] * grid[1], token + rows * cols
    return Layout(runs, min(window[0], max(sizes[::2])), min(window[1], max(sizes[1::2])))
