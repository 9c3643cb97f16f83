"""Which weights a stage trains, and at what rate."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from mmkernels.hf.adapters import NEW_WEIGHT
from mmkernels.hf.core.state import family_in
from mmkernels.hf.core.structure import layer_stack
from mmkernels.training.recipe import Stage


def parts_of(model: PreTrainedModel) -> dict[str, list[nn.Parameter]]:
    """Every weight in exactly one part. A CLIP prompt encoder and an audio tower are in none: they stay frozen."""
    base, family = model.base_model, family_in(model)
    tower, language_model = set(family.tower(base).parameters()), set(family.language_model(base).parameters())
    language_model |= set(model.get_output_embeddings().parameters())
    audio = {weight for name, part in base.named_children() if "audio" in name for weight in part.parameters()}
    for path in family.projector_paths(base):  # some sit inside the tower
        tower -= set(base.get_submodule(path).parameters())
    parts: dict[str, list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        if "prompt_encoder." in name or weight in audio:
            continue
        if NEW_WEIGHT.search(name):
            part = "adapter" if "prompt_adapter." in name else "experts"
        elif weight in language_model:
            part = "language_model"
        else:
            part = "tower" if weight in tower else "projector"
        parts.setdefault(part, []).append(weight)
    return parts


def check_stage(model: PreTrainedModel, stage: Stage) -> None:
    if missing := [part for part in stage.train if part not in parts_of(model)]:
        raise ValueError(
            f"stage {stage.name!r} trains {', '.join(missing)}, which the model lacks; see the recipe's [patch]"
        )


def select_weights(model: PreTrainedModel, stage: Stage) -> None:
    model.requires_grad_(False)
    parts = parts_of(model)
    for part in stage.train:
        for weight in parts[part]:
            weight.requires_grad_(True)


def parameter_groups(model: PreTrainedModel, stage: Stage, weight_decay: float) -> list[dict[str, Any]]:
    """The tower's last layer gets the stage's rate, and each one below it `layer_decay` times less."""
    tower = family_in(model).tower(model.base_model)
    path = layer_stack(tower) or ""
    count, below_top = len(tower.get_submodule(path)), {}
    for name, weight in tower.named_parameters():
        if layer := re.match(rf"{re.escape(path)}\.(\d+)\.", name):
            below_top[weight] = count - 1 - int(layer[1])
        elif re.match("embeddings|pre_layrnorm|patch_embed|patch_conv|pos_embed|post_conv|ln_pre", name):
            below_top[weight] = count
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for weight in model.parameters():
        if weight.requires_grad:
            rate = stage.learning_rate * stage.layer_decay ** below_top.get(weight, 0)
            groups.setdefault((rate, weight_decay if weight.dim() > 1 else 0.0), []).append(weight)
    ordered = sorted(groups.items(), key=lambda item: item[0], reverse=True)  # Trainer logs the first group's rate
    return [{"params": weights, "lr": rate, "weight_decay": decay} for (rate, decay), weights in ordered]
