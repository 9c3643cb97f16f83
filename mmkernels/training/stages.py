"""Which weights a stage trains, and at what rate."""

import re
from typing import Any

from torch import nn

from mmkernels.hf.methods.forwards import STATE
from mmkernels.hf.methods.towers import describe
from mmkernels.training.recipe import Stage


def parts_of(model: Any) -> dict[str, list[nn.Parameter]]:
    """Every weight in exactly one part. A CLIP prompt encoder is in none: it stays frozen."""
    base, family = model.base_model, getattr(model, STATE)
    tower, language_model = set(family.towers(base)[0].parameters()), set(family.language_model(base).parameters())
    language_model |= set(model.get_output_embeddings().parameters())
    parts: dict[str, list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        if "prompt_encoder." in name:
            continue
        if "_expert." in name or "prompt_adapter." in name:
            part = "experts" if "_expert." in name else "adapter"
        elif weight in language_model:
            part = "language_model"
        else:  # Qwen-VL keeps its projectors, the mergers, inside the tower
            part = "tower" if weight in tower and "merger" not in name else "projector"
        parts.setdefault(part, []).append(weight)
    return parts


def check_stage(model: Any, stage: Stage) -> None:
    if missing := [part for part in stage.train if part not in parts_of(model)]:
        raise ValueError(
            f"stage {stage.name!r} trains {', '.join(missing)}, which the model lacks; see the recipe's [patch]"
        )


def select_weights(model: Any, stage: Stage) -> None:
    model.requires_grad_(False)
    parts = parts_of(model)
    for part in stage.train:
        for weight in parts[part]:
            weight.requires_grad_(True)


def parameter_groups(model: Any, stage: Stage, weight_decay: float) -> list[dict[str, Any]]:
    """The tower's last layer gets the stage's rate, and each one below it `layer_decay` times less."""
    tower = getattr(model, STATE).towers(model.base_model)[0]
    path = describe(tower).layers
    count, below_top = len(tower.get_submodule(path)), {}
    for name, weight in tower.named_parameters():
        if layer := re.match(rf"{re.escape(path)}\.(\d+)\.", name):
            below_top[weight] = count - 1 - int(layer[1])
        elif re.match("embeddings|pre_layrnorm|patch_embed|pos_embed", name):
            below_top[weight] = count
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for weight in model.parameters():
        if weight.requires_grad:
            rate = stage.learning_rate * stage.layer_decay ** below_top.get(weight, 0)
            groups.setdefault((rate, weight_decay * (weight.dim() > 1)), []).append(weight)
    ordered = sorted(groups.items(), key=lambda item: item[0], reverse=True)  # Trainer logs the first group's rate
    return [{"params": weights, "lr": rate, "weight_decay": decay} for (rate, decay), weights in ordered]
