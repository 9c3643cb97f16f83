from collections.abc import Sequence

from torch import Tensor, nn

from mmkernels.nn.plain import call_linear
from mmkernels.ops.merge.geometry import as_window, merged_grid
from mmkernels.ops.merge.op import window_merge, window_merge_packed


class VisualMerger(nn.Module):
    """MammothModa's merger: mean-pool each window, then the optional norm and projector.

    Pooling first leaves the projector 1 / (wh * ww) of its work. `window` may be changed at any time.
    """

    def __init__(
        self, window: int | Sequence[int] = 2, *, norm: nn.Module | None = None, projector: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.window = window
        self.norm = norm
        self.projector = projector

    @classmethod
    def from_projector(
        cls, projector: nn.Module, window: int | Sequence[int] = 2, *, norm: nn.Module | None = None
    ) -> "VisualMerger":
        return cls(window, norm=norm, projector=projector)

    @property
    def window(self) -> tuple[int, int]:
        return self._window

    @window.setter
    def window(self, window: int | Sequence[int]) -> None:
        self._window = as_window(window)

    def merged_grid(self, grid: Sequence[int]) -> tuple[int, int]:
        return merged_grid(grid, self.window)

    def forward(self, x: Tensor, grid: Sequence, *, prefix: int = 0) -> Tensor:
        """`x` is ``[B, prefix + H*W, C]`` with one grid, or ``[sum(H*W), C]`` with a list of grids."""
        if x.dim() == 2 and prefix == 0:
            x = window_merge_packed(x, grid, self.window)
        else:
            x = window_merge(x, grid, self.window, prefix=prefix)
        x = x if self.norm is None else self.norm(x)
        return x if self.projector is None else call_linear(self.projector, x)

    def extra_repr(self) -> str:
        return f"window={self.window}"
