"""The registry of model families, by the `model_type` of their config."""

from transformers import PreTrainedConfig, PreTrainedModel

from mmkernels.hf.core.parts import find_tower, model_type
from mmkernels.hf.families import (
    bare,
    gemma3,
    gemma4,
    idefics3,
    internvl,
    lfm2_vl,
    llava,
    llava_next,
    llava_onevision,
    paligemma,
    pixtral,
    qwen_vl,
)
from mmkernels.hf.families.base import Family
from mmkernels.hf.options import Options

FAMILIES: dict[str, type[Family]] = {}


def register_family(family: type[Family]) -> type[Family]:
    """Give the methods to the models of the family's `model_types`. Can be used as a class decorator.

    Args:
        family: A subclass of `Family`. It takes the place of any earlier one for the same types.
    """
    if not (isinstance(family, type) and issubclass(family, Family) and family.model_types):
        raise TypeError(f"expected a subclass of mmkernels.hf.Family with model_types, got {family!r}")
    FAMILIES.update(dict.fromkeys(family.model_types, family))
    return family


def family_for(config: PreTrainedConfig, options: Options | None = None) -> Family:
    """The description of models with this config, set to `options`. It needs no model."""
    registered = FAMILIES.get(model_type(config))
    family = ((registered and registered.variant(config)) or bare.Undescribed)(config)
    family.set_options(options or Options())
    return family


def family_of(model: PreTrainedModel) -> Family:
    """As `family_for`, and it also knows a tower or a language model on its own."""
    family = family_for(model.config)
    if not isinstance(family, bare.Undescribed) or model.config.is_encoder_decoder:
        return family
    if model.main_input_name == "pixel_values":
        return bare.BareTower(model.config)
    takes_images = find_tower(model) is not None or hasattr(model.base_model, "get_image_features")
    is_text_only = not takes_images and model.config.get_text_config() is model.config
    return bare.BareLanguageModel(model.config) if is_text_only and model.main_input_name == "input_ids" else family


for _family in (
    llava.Llava,
    llava_next.LlavaNext,
    llava_onevision.LlavaOnevision,
    internvl.InternVL,
    gemma3.Gemma3,
    gemma4.Gemma4,
    paligemma.PaliGemma,
    idefics3.Idefics3,
    lfm2_vl.Lfm2VL,
    pixtral.Mistral3,
    qwen_vl.Qwen2VL,
    qwen_vl.Qwen25VL,
    qwen_vl.Qwen3VL,
    qwen_vl.Qwen35,
    qwen_vl.Glm4V,
):
    register_family(_family)
