"""PIP-MM's attention pictures: where the tower's prompt token, or its CLS, looks."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mmkernels.hf.core.state import family_in
from mmkernels.hf.core.structure import cls_holders
from mmkernels.hf.families.varying import VaryingGrids
from mmkernels.hf.speed.attention import collect_prefix_scores


@torch.no_grad()
def prefix_attention_map(model: Any, inputs: Any) -> Tensor:
    """``[views, rows, cols]``: the first token's attention on the patches, averaged over heads and layers."""
    family = family_in(model)
    if not cls_holders(family.tower(model.base_model)) and not family.options.prompt_cls:
        raise ValueError("this model's tower has no CLS or prompt token, so there is no attention map to draw")
    if not family.inputs or isinstance(family, VaryingGrids):
        raise ValueError(f"there is no attention map for {family.name}, whose views have no fixed grid")
    with collect_prefix_scores() as scores:
        model(**inputs, logits_to_keep=1)
    if not scores:
        raise ValueError("the tower's attention did not run fused, so there are no scores to draw")
    read = getattr(model.config, "vision_feature_layer", -1)  # the layers after these don't reach the answer
    scores = scores[: max(index % (len(scores) + 1) for index in ([read] if isinstance(read, int) else read)) or None]
    rows, cols = family.patch_grid()
    return torch.stack(scores).float().mean((0, 2))[:, 0, -rows * cols :].unflatten(1, (rows, cols))


def draw(model: Any, inputs: Any, image: Image.Image) -> Image.Image:
    """The one image in `inputs`, dimmed where its global view gets little attention."""
    family = family_in(model)
    heat = prefix_attention_map(model, inputs)[family.global_view].cpu()
    heat = (heat / heat.flatten().quantile(0.98)).clamp(max=1)  # a few sink patches would hide the rest
    shown = family.shown_part(image)
    mask = Image.fromarray(np.uint8(255 * (0.15 + 0.85 * heat.numpy()))).resize(shown.size, Image.Resampling.BICUBIC)
    return Image.composite(shown, Image.new("RGB", shown.size, "midnightblue"), mask)
