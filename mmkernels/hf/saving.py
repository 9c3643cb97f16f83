"""`save_pretrained` for patched models and processors. checkpoint.py describes the files."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

from transformers import PreTrainedModel, ProcessorMixin

from mmkernels.hf import adapters, checkpoint
from mmkernels.hf.checkpoint import Location
from mmkernels.hf.core.overrides import override
from mmkernels.hf.core.state import options_of
from mmkernels.hf.options import Options


def install(model: PreTrainedModel) -> None:
    """Make every way of saving a patched model keep its options."""
    override(model, "save_pretrained", _save_model)
    if _options(model).methods:
        override(model, "load_adapter", adapters.load_whole)
        for part in {model.base_model, model.get_decoder()} - {model}:
            if isinstance(part, PreTrainedModel):
                override(part, "save_pretrained", _refuse_part, _options(model).methods)
    adapters.follow(model)


def _options(model: PreTrainedModel) -> Options:
    return options_of(model) or Options()


def _save_model(
    model: PreTrainedModel, stock: Callable[..., None], save_directory: Location, *args: Any, **kwargs: Any
) -> None:
    options = _options(model)
    if not options.methods and not checkpoint.is_ours(type(model.config)):
        return stock(save_directory, *args, **kwargs)
    if getattr(model, "_hf_peft_config_loaded", False):
        return adapters.save_from_model(model, stock, save_directory, *args, **kwargs)

    # A twin shares the weights but not the config, so the live one never changes, and no unguarded file is written.
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), config=copy.deepcopy(model.config))

    def write_config(folder: Location) -> None:
        del twin.config.save_pretrained
        checkpoint.write_config(model, twin.config, options, folder)

    twin.config.save_pretrained = write_config
    return type(model).save_pretrained(twin, save_directory, *args, **kwargs)


def _refuse_part(
    part: PreTrainedModel, stock: Callable[..., None], methods: list[str], *args: Any, **kwargs: Any
) -> None:
    """For the models inside a patched one, whose own checkpoints would hold no options and no guard."""
    raise ValueError(f"this {type(part).__name__} would load without {', '.join(methods)}; save the whole model")


def save_processor(
    processor: ProcessorMixin, stock: MethodType, save_directory: Location, *args: Any, **kwargs: Any
) -> list[str]:
    """Save a linked processor so that AutoProcessor links it again. `stock` is its stock `save_pretrained`."""
    is_ours = checkpoint.is_ours(processor.stock_class)
    if not is_ours and not _options(processor).methods:
        return stock(save_directory, *args, **kwargs)
    saved = processor.to_dict() | {"auto_map": {"AutoProcessor": f"{checkpoint.STUB}.Processor"}}
    if is_ours:  # AutoProcessor prefers a registered class of another package to `auto_map`
        saved["processor_class"] = checkpoint.PREFIX + saved["processor_class"]
    twin = copy.copy(processor)
    twin.to_dict = lambda: saved
    checkpoint.write_stub(save_directory)
    return stock.__func__(twin, save_directory, *args, **kwargs)
