"""A vision tower or a language model on its own."""

from typing import Any, ClassVar

from mmkernels.hf.families.base import Family
from mmkernels.hf.methods.experts import LANGUAGE_MODELS
from mmkernels.hf.methods.towers import TOWERS, is_tower


class BareTower(Family):
    name = "Vision tower"
    model_types = (*TOWERS, "clip", "siglip")
    inputs: ClassVar[dict[str, str]] = {}
    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(
        ("merge_window", "visual_experts", "prompt_cls", "frame_positions", "labelled_loss"),
        "it has no projector or language model; mmkernels.nn has the parts",
    )

    def towers(self, base: Any) -> list[Any]:
        return [module for module in base.modules() if is_tower(module)]

    def language_model(self, base: Any) -> Any:
        return None


class BareLanguageModel(Family):
    """The caller passes visual_mask and frame_ids beside inputs_embeds."""

    name = "Language model"
    model_types = tuple(LANGUAGE_MODELS)
    language_model_path = ""
    inputs: ClassVar[dict[str, str]] = {}
    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(("merge_window", "prompt_cls"), "it has no vision tower")

    def towers(self, base: Any) -> list[Any]:
        return []


class Undescribed(BareTower):
    """Any other model. It gets the speed-ups, which need no description."""

    model_types = ()
    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(
        ("merge_window", "visual_experts", "prompt_cls", "frame_positions"),
        "its family has no description; mmkernels.hf.register_family adds one",
    )

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.name = config.model_type

    def towers(self, base: Any) -> list[Any]:
        return []
