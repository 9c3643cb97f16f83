"""Gemma 3's projector begins with a pool of its own. The merger follows that, ahead of the norm and the projection."""

from collections.abc import Callable
from math import isqrt

from torch import Tensor, nn
from transformers import PreTrainedModel

from mmkernels.hf.core.overrides import override
from mmkernels.hf.core.structure import Owner, copies
from mmkernels.hf.families.base import Family, Grid
from mmkernels.nn import VisualMerger


class Gemma3(Family):
    name = "Gemma 3"
    model_types = ("gemma3",)

    def grid(self) -> Grid:
        return isqrt(self.config.mm_tokens_per_image), isqrt(self.config.mm_tokens_per_image)

    def install_merger(self, base: PreTrainedModel) -> None:
        for pool in copies(base, f"{self.projector_path}.avg_pool"):
            override(pool, "forward", _pool_again, Owner(base))


def _pool_again(pool: nn.Module, stock: Callable[[Tensor], Tensor], base: Owner, grids: Tensor) -> Tensor:
    merger: VisualMerger = base.model.visual_merger  # type: ignore[assignment]
    grids = stock(grids)
    if merger.window == (1, 1):
        return grids
    merged = merger(grids.flatten(2).transpose(1, 2), grids.shape[2:])
    return merged.transpose(1, 2).unflatten(2, merger.merged_grid(grids.shape[2:]))
