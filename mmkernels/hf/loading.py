"""Loads a saved patched model whole."""

from dataclasses import asdict
from os import PathLike
from typing import Any

import transformers
from transformers import AutoImageProcessor, AutoProcessor, PreTrainedConfig, ProcessorMixin
from transformers.utils import cached_file

from mmkernels.hf.families import FAMILIES
from mmkernels.hf.patching import patch
from mmkernels.hf.saving import take_options

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")


def from_pretrained(path: str | PathLike[str], **kwargs: Any) -> tuple[Any, Any]:
    """Load a model, patched as it was saved, and its processor, which is None if the folder has none.

    A stock checkpoint is patched with the defaults. Keyword arguments, such as `dtype` and `device_map`, go to
    transformers' `from_pretrained`.
    """
    hub = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
    saved, _ = PreTrainedConfig.get_config_dict(path, **hub)
    options, model_type = take_options(saved), saved.get("model_type")
    if model_type not in FAMILIES:
        raise ValueError(f"{path} holds a model of type {model_type!r}; mmkernels supports {', '.join(FAMILIES)}")
    overrides = {name: kwargs.pop(name) for name in ("attn_implementation",) if name in kwargs}
    config = transformers.CONFIG_MAPPING[model_type].from_dict(saved, **overrides)
    stock = getattr(transformers, (config.architectures or [""])[0], None)
    stock = stock or transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]

    def build(model: Any, *args: Any, **init_kwargs: Any) -> None:
        stock.__init__(model, *args, **init_kwargs)
        patch(model, **asdict(options))

    # Patched at construction, the new weights are loaded, quantised, sharded and placed like all others.
    loader: Any = type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
    model, info = loader.from_pretrained(path, config=config, output_loading_info=True, **kwargs)
    if type(model) is loader:
        model.__class__ = stock
    if options.methods and (info["missing_keys"] or info["unexpected_keys"]):
        raise ValueError(
            f"the weights in {path} don't match its options: missing {sorted(info['missing_keys'])}, "
            f"unexpected {sorted(info['unexpected_keys'])}"
        )
    processor = _load_processor(path, hub)
    patch(model, processor if isinstance(processor, ProcessorMixin) else None)
    return model, processor


def _load_processor(path: str | PathLike[str], hub: dict[str, Any]) -> Any:
    found = [
        name for name in _PROCESSOR_FILES if cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub)
    ]
    if not found:
        return None
    return (AutoImageProcessor if found == ["preprocessor_config.json"] else AutoProcessor).from_pretrained(path, **hub)
