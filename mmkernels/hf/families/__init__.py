"""The registry of model families, by the `model_type` of their config."""

from mmkernels.hf.families import bare, gemma3, idefics3, internvl, llava, llava_next, llava_onevision, qwen_vl
from mmkernels.hf.families.base import Family

FAMILIES: dict[str, type[Family]] = {}


def register_family(family: type[Family]) -> type[Family]:
    """Make `patch` accept the family's `model_types`. Can be used as a class decorator."""
    if not (isinstance(family, type) and issubclass(family, Family) and family.model_types):
        raise TypeError(f"expected a subclass of mmkernels.hf.Family with model_types, got {family!r}")
    FAMILIES.update(dict.fromkeys(family.model_types, family))
    return family


for _family in (
    llava.Llava,
    llava_next.LlavaNext,
    llava_onevision.LlavaOnevision,
    internvl.InternVL,
    gemma3.Gemma3,
    idefics3.Idefics3,
    qwen_vl.Qwen25VL,
    qwen_vl.Qwen3VL,
    bare.BareTower,
    bare.BareLanguageModel,
):
    register_family(_family)
