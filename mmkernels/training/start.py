"""The model and processor that a stage starts from."""

from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from mmkernels.hf import from_pretrained, patch
from mmkernels.training.assemble import assemble
from mmkernels.training.files import check_files
from mmkernels.training.recipe import OFFLINE_MODELS, Recipe
from mmkernels.training.settings import check_keys, check_type

_PARTS = ("image_processor", "video_processor")
_OWN_SETTINGS = ("max_tiles",)  # the processor's others describe the model, and can't change without it


def load_source(recipe: Recipe, saved: Path | None, dtype: torch.dtype | str = torch.float32) -> tuple[Any, Any]:
    """The model and processor as they were saved. `saved` is a checkpoint or an earlier stage's result."""
    set_seed(recipe.seed)
    if saved is None and recipe.start in (None, *OFFLINE_MODELS):
        for source in recipe.model.values():
            if isinstance(source, str):
                check_files(Path(source))
        model, processor = assemble(recipe.start, **recipe.model)
    elif saved is None and str(recipe.start).startswith((".", "/")) and not Path(str(recipe.start)).is_dir():
        raise ValueError(f"the start model's folder {recipe.start} does not exist")
    else:
        check_files(saved or Path(str(recipe.start)))
        model, processor = from_pretrained(saved or str(recipe.start), dtype=dtype)
        if hasattr(model, "merge_and_unload"):  # a PEFT adapter; stages train whole parts
            model = model.merge_and_unload()
    if processor is None:
        raise ValueError(f"{recipe.start} has no processor files")
    return model, processor


def load_start(recipe: Recipe, saved: Path | None) -> tuple[Any, Any]:
    """As `load_source`, in fp32 and patched as the recipe says."""
    model, processor = load_source(recipe, saved)
    if not getattr(processor, "chat_template", None):
        raise ValueError(f"the processor of {recipe.start} has no chat template, which marks the answers")
    set_processor_options(processor, recipe.processor)
    try:
        patch(model, processor, **{"labelled_loss": True, **recipe.patch})
    except TypeError as error:
        raise ValueError(f"[patch]: {error}") from error
    return model, processor


def set_processor_options(processor: Any, options: dict[str, Any]) -> None:
    """Change the processor itself, so that the trained model's folder prepares images as training did."""
    parts = {name: part for name in _PARTS if (part := getattr(processor, name, None)) is not None}
    own = [name for name in _OWN_SETTINGS if hasattr(processor, name)]
    accepted = {name: set(part.valid_kwargs.__annotations__) & set(dir(part)) for name, part in parts.items()}
    check_keys("[processor]", options, sorted(set(own).union(*accepted.values())))
    for key, value in options.items():
        if key in ("num_frames", "fps", "max_frames", "min_frames", "do_sample_frames"):
            raise ValueError(f"[processor] can't set {key}; set frames at the top of the recipe")
        owners = [processor] if key in own else [parts[name] for name in parts if key in accepted[name]]
        if isinstance(current := getattr(owners[0], key), (bool, int, float)):
            check_type("[processor]", key, value, type(current))
        if key in own:
            setattr(processor, key, value)
    for name, part in parts.items():
        if changes := {key: value for key, value in options.items() if key in accepted[name]}:
            setattr(processor, name, type(part).from_dict(part.to_dict() | changes))
            # A processor class may have defaults that outrank its parts' settings; only its tokenizer's outrank those.
            defaults = getattr(processor.valid_processor_kwargs, "_defaults", {})
            group = "images_kwargs" if name == "image_processor" else "videos_kwargs"
            outranked = changes.keys() & {*defaults.get(group, {}), *getattr(processor, group, {})}
            processor.tokenizer.init_kwargs |= {key: changes[key] for key in outranked}
