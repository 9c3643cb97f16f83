"""Models that need no description: a tower or a language model on its own, and any other."""

from typing import ClassVar

from torch import nn
from transformers import PreTrainedConfig

from mmkernels.hf.families.base import Family

_METHODS = ("merge_window", "visual_experts", "prompt_cls", "frame_positions")


class Undescribed(Family):
    """It gets the speed-ups, and none of the methods."""

    inputs: ClassVar[dict[str, str]] = {}
    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(
        _METHODS, "its family has no description; mmkernels.hf.register_family adds one"
    )

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.name = config.model_type or type(config).__name__


class BareTower(Family):
    name = "Vision tower"
    inputs: ClassVar[dict[str, str]] = {}
    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(
        (*_METHODS, "labelled_loss"), "it has no projector or language model; mmkernels.nn has the parts"
    )


class BareLanguageModel(Family):
    """The caller passes visual_mask and frame_ids beside inputs_embeds."""

    name = "Language model"
    inputs: ClassVar[dict[str, str]] = {}
    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(("merge_window", "prompt_cls"), "it has no vision tower")

    def language_model(self, base: nn.Module) -> nn.Module:
        return base
