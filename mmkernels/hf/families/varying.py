"""The base of the families whose views have any size.

Their image encoders split the projected tokens by counts of their own. So with a window the projector first passes its
input through, and is applied once the stock encoder has returned and the merger has pooled.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mmkernels.hf.core.overrides import override, override_by_keyword
from mmkernels.hf.core.state import current, run_in
from mmkernels.hf.core.structure import copies
from mmkernels.hf.families.base import Family, Grid, Inputs, Layout
from mmkernels.hf.processing.placeholders import Patched, PatchedForGrids


class VaryingGrids(Family):
    """A cell is the part of the tower's output that the stock projector turns into one token."""

    processor_mixin: ClassVar[type[Patched]] = PatchedForGrids

    def grids(self, modality: str, inputs: Inputs) -> list[Grid]:
        """The cells of each view or frame, from the processor's output."""
        raise NotImplementedError

    def with_merged_grids(self, inputs: Inputs) -> dict[str, Any]:
        """The image or video processor's output, with the sizes that would give the merged grids."""
        raise NotImplementedError

    def to_cells(self, projector: Any, features: Tensor, *others: Any) -> Tensor:
        """Takes the projector's arguments, and gives what it gives but with cells in place of tokens."""
        return features

    def project(self, projector: nn.Module, cells: Tensor) -> Tensor:
        """[cells, C] to [cells, the language model's width]."""
        return projector(cells)

    def view_lengths(self, modality: str, inputs: Inputs) -> list[int]:
        return [prod(self.merger.merged_grid(grid)) for grid in self.grids(modality, inputs)]

    def layout(self, modality: str, inputs: Inputs) -> Layout:
        starts = [0, *accumulate(self.view_lengths(modality, inputs))][:-1]
        return Layout(views=starts, frames=starts)

    def install_merger(self, base: PreTrainedModel) -> None:
        for modality in self.inputs:
            override_by_keyword(base, f"get_{modality}_features", _encode_merged, self, modality)
        for path in self.projector_paths(base):
            for projector in copies(base, path):
                override(projector, "forward", _project_or_wait, self)


def required(inputs: Inputs, name: str) -> Any:
    if inputs.get(name) is None:
        raise ValueError(f"the sizes of the views are not known; pass {name} as the processor returns it")
    return inputs[name]


def _project_or_wait(
    projector: nn.Module, stock: Callable[..., Tensor], family: VaryingGrids, /, *args: Any, **kwargs: Any
) -> Tensor:
    if current.call.skips_projector:
        return family.to_cells(projector, *args, *kwargs.values())
    return stock(*args, **kwargs)


def _encode_merged(
    base: PreTrainedModel, stock: Callable[..., Any], family: VaryingGrids, modality: str, inputs: Inputs
) -> Any:
    call = current.call
    if family.merger.window == (1, 1) or call.skips_projector:  # a video encoder may call the image encoder
        return stock(**inputs)
    grids = family.grids(modality, inputs)
    output = run_in(call._replace(skips_projector=True), stock, **{**inputs, "return_dict": True})
    cells = [output.pooler_output, *(output.get("deepstack_features") or ())]
    merged = [
        _merge(family, base.get_submodule(path), part, grids)
        for path, part in zip(family.projector_paths(base), cells, strict=True)
    ]
    output.pooler_output = merged[0]
    if len(merged) > 1:
        output.deepstack_features = merged[1:]
    return output.to_tuple() if inputs.get("return_dict") is False else output


def _merge(
    family: VaryingGrids, projector: nn.Module, cells: Tensor | Sequence[Tensor], grids: list[Grid]
) -> Tensor | Sequence[Tensor]:
    """`cells` is one tensor, or one for each image or video, and so is the result."""
    if isinstance(cells, Tensor):
        return family.project(projector, family.merger(cells, grids))
    tokens = family.project(projector, family.merger(torch.cat(list(cells)), grids))
    stock_ends = list(accumulate([prod(grid) for grid in grids]))
    merged_ends = list(accumulate([prod(family.merger.merged_grid(grid)) for grid in grids]))
    ends = [merged_ends[stock_ends.index(end)] for end in accumulate([len(item) for item in cells])]
    return tokens.tensor_split(ends[:-1])
