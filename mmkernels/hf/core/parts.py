"""Finds a model's parts."""

import inspect

from torch import nn


def model_type(config: object) -> str:
    """The type of the config's class. Files often overwrite the instance's: SmolVLM's tower says "idefics3"."""
    return getattr(type(config), "model_type", "")


def find_tower(model: nn.Module) -> nn.Module | None:
    """The vision tower of a transformers model. A model that takes only pixels is its own."""
    tower = model.get_encoder(modality="image")  # type: ignore[operator]
    if tower is not model:
        # An encoder-decoder model may give its whole encoder, whatever is asked for.
        takes_text = "input_ids" in inspect.signature(tower.forward).parameters
        return find_tower(tower) if takes_text and hasattr(tower, "get_encoder") else tower
    first_input = next(iter(inspect.signature(model.forward).parameters), None)
    return model.base_model if "pixel_values" in (model.main_input_name, first_input) else None
