"""Gemma 3's projector begins with a pool of its own. The merger follows that, ahead of the norm and the projection."""

from math import isqrt
from typing import Any

from torch import Tensor

from mmkernels.hf.core.overrides import override
from mmkernels.hf.families.base import Family
from mmkernels.nn import VisualMerger


class Gemma3(Family):
    name = "Gemma 3"
    model_types = ("gemma3",)

    def grid(self) -> tuple[int, int]:
        return isqrt(self.config.mm_tokens_per_image), isqrt(self.config.mm_tokens_per_image)

    def install_merger(self, base: Any) -> None:
        for module in base.multi_modal_projector.modules():  # PEFT may hold several copies
            if "avg_pool" in module._modules:
                override(module.avg_pool, "forward", _pool_again, self.merger)


def _pool_again(pool: Any, stock: Any, merger: VisualMerger, grids: Tensor) -> Tensor:
    grids = stock(grids)
    if merger.window == (1, 1):
        return grids
    merged = merger(grids.flatten(2).transpose(1, 2), grids.shape[2:])
    return merged.transpose(1, 2).unflatten(2, merger.merged_grid(grids.shape[2:]))
