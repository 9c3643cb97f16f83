"""Loads a checkpoint or a PEFT adapter whole, with its processor."""

import copy
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)
from transformers.models.auto.processing_auto import processor_class_from_name
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, PROCESSOR_NAME, cached_file

from mmkernels.hf import adapters
from mmkernels.hf.checkpoint import PREFIX, Location, take_options
from mmkernels.hf.options import Options
from mmkernels.hf.patching import add_weights, patch

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_SPEED_ARGUMENTS = ("kernels", "cuda_graphs")
_PROCESSOR_FILES = (PROCESSOR_NAME, "preprocessor_config.json", "tokenizer_config.json")


class Adapter(NamedTuple):
    path: Location
    settings: dict[str, Any]  # PEFT's own, without the guard
    options: Options | None

    @property
    def base(self) -> str:
        if not self.settings.get("base_model_name_or_path"):
            raise ValueError(
                f"the adapter in {self.path} names no base model; set base_model_name_or_path in its "
                f"{ADAPTER_CONFIG_NAME}, or patch the base model and pass it to peft.PeftModel.from_pretrained"
            )
        return self.settings["base_model_name_or_path"]


def from_pretrained(path: Location, **kwargs: Any) -> tuple[Any, Any]:
    """Load a model, patched as it was saved, and its processor, which is None if the folder has none.

    A stock checkpoint is patched with the defaults. A PEFT adapter gives a `PeftModel` around the base model that it
    names. No code in the folder is run, whatever `trust_remote_code` says.

    Args:
        path: a folder or a Hub name.
        **kwargs: `kernels` and `cuda_graphs` go to `patch`, and `is_trainable` to PEFT. The others, such as `dtype`,
            `device_map` and `quantization_config`, go to transformers' `from_pretrained`.
    """
    hub = hub_arguments(kwargs)
    adapter = None if find_file(path, CONFIG_NAME, hub) else read_adapter(path, hub)
    if adapter is None:
        model, processor, _ = load(path, kwargs)
        return model, processor

    import peft

    is_trainable = kwargs.pop("is_trainable", False)
    model, processor, _ = load(adapter.base, kwargs | base_arguments(adapter, hub))
    processor = prepare_for(adapter, model, processor, hub)
    config = peft.PeftConfig.from_peft_type(**adapter.settings)
    arguments = {"config": config, "is_trainable": is_trainable, "strict_adapter_check": "error"}
    return peft.PeftModel.from_pretrained(model, path, **arguments, **hub), processor


def hub_arguments(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}


def find_file(path: Location, name: str, hub: dict[str, Any]) -> str | None:
    return cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub)


def read_adapter(path: Location, hub: dict[str, Any]) -> Adapter | None:
    if (file := find_file(path, ADAPTER_CONFIG_NAME, hub)) is None:
        return None
    settings = json.loads(Path(file).read_text(encoding="utf-8"))
    return Adapter(path, settings, adapters.unguard(settings))


def base_arguments(adapter: Adapter, hub: dict[str, Any]) -> dict[str, Any]:
    """A revision or subfolder that the caller gives is the adapter's, not the base model's."""
    return hub | {"revision": adapter.settings.get("revision") or "main", "subfolder": ""}


def prepare_for(adapter: Adapter, model: PreTrainedModel, processor: Any, hub: dict[str, Any]) -> Any:
    """Patch a base model as the adapter's was. Returns the adapter's processor, or else the base model's."""
    own = load_processor(adapter.path, hub)
    processor = own if isinstance(own, ProcessorMixin) else processor or own
    patch(model, _linkable(processor), **(asdict(adapter.options) if adapter.options else {}))
    return processor


def load(path: Location, kwargs: dict[str, Any]) -> tuple[PreTrainedModel, Any, dict[str, Any]]:
    """The patched model, its processor, and transformers' report on the weights."""
    kwargs = kwargs | {"trust_remote_code": False}
    hub, speed = hub_arguments(kwargs), {name: kwargs.pop(name) for name in _SPEED_ARGUMENTS if name in kwargs}
    if isinstance(config := kwargs.pop("config", None), PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config, kwargs = _load_config(config or path, kwargs)
    options = take_options(config)

    stock = model_class(config)
    loader = _with_new_modules(stock, options) if options.methods else stock
    model, info = loader.from_pretrained(path, config=config, **kwargs | hub | {"output_loading_info": True})
    if type(model) is loader:
        model.__class__ = stock
    missing, unexpected = sorted(info["missing_keys"]), sorted(info["unexpected_keys"])
    if (options.methods and (missing or unexpected)) or any(map(adapters.NEW_WEIGHT.search, unexpected)):
        raise ValueError(f"the weights in {path} don't match its options: missing {missing}, unexpected {unexpected}")
    processor = load_processor(path, hub)
    patch(model, _linkable(processor), **asdict(options), **speed)
    return model, processor, info


def _load_config(path: Location, kwargs: dict[str, Any]) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """Returns the config with the caller's changes, and the arguments that are left for the model."""
    for_model = {name: kwargs[name] for name in ("dtype", "torch_dtype", "quantization_config") if name in kwargs}
    for_config = {name: value for name, value in kwargs.items() if name not in for_model}
    saved, _ = PreTrainedConfig.get_config_dict(path, **hub_arguments(kwargs))
    if saved.get("auto_map") and saved.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"the model in {path} needs code from its folder, which mmkernels.from_pretrained never runs; "
            "load it with transformers and trust_remote_code=True, then call mmkernels.patch"
        )
    config, unused = AutoConfig.from_pretrained(path, return_unused_kwargs=True, **for_config)
    return config, unused | for_model


def model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that saved the checkpoint, or else the one with the head that its type usually has."""
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if named is not None:
        return named
    for mapping in ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_MAPPING"):
        if found := getattr(transformers, mapping).get(type(config), None):
            return found[0] if isinstance(found, tuple) else found
    raise ValueError(f"transformers has no model class for the type {config.model_type!r}")


def _with_new_modules(stock: type[PreTrainedModel], options: Options) -> type[PreTrainedModel]:
    """A class that has the new weights from construction, so they are loaded, sharded and placed like all others.

    They stay unquantised, so that they can be trained. Every quantiser passes over the modules that a model keeps in
    float32, so they are on that list until the quantiser has read it, which is before their dtype is chosen.
    """

    def build(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        stock.__init__(model, *args, **kwargs)
        add_weights(model, options)
        model._keep_in_fp32_modules = set(model._keep_in_fp32_modules or ()) | _new_modules(model)

    def plan_dtypes(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
        model._keep_in_fp32_modules -= _new_modules(model)
        return stock._get_dtype_plan(model, dtype)

    members = {"__init__": build, "_get_dtype_plan": plan_dtypes, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), members)


def _new_modules(model: nn.Module) -> set[str]:
    return {name for name, _ in model.named_modules() if adapters.NEW_WEIGHT.search(name)}


def load_processor(path: Location, arguments: dict[str, Any]) -> Any:
    """The folder's processor, image processor or tokenizer, not yet linked to a model, or None."""
    arguments = arguments | {"trust_remote_code": False}
    found = {name: file for name in _PROCESSOR_FILES if (file := find_file(path, name, hub_arguments(arguments)))}
    if not found:
        return None
    if PROCESSOR_NAME in found:
        name = json.loads(Path(found[PROCESSOR_NAME]).read_text(encoding="utf-8")).get("processor_class") or ""
        if name.startswith(PREFIX):
            return processor_class_from_name(name.removeprefix(PREFIX)).from_pretrained(path, **arguments)
    if list(found) == ["preprocessor_config.json"]:
        saved = json.loads(Path(found["preprocessor_config.json"]).read_text(encoding="utf-8"))
        is_audio = "sampling_rate" in saved
        return (transformers.AutoFeatureExtractor if is_audio else AutoImageProcessor).from_pretrained(
            path, **arguments
        )
    return AutoProcessor.from_pretrained(path, **arguments)


def _linkable(processor: Any) -> ProcessorMixin | None:
    return processor if isinstance(processor, ProcessorMixin) else None
