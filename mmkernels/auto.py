"""What transformers' Auto classes reach through a checkpoint's stub. Saved checkpoints import these two names."""

import copy
from dataclasses import asdict
from typing import Any, NoReturn

from transformers import CONFIG_NAME, AutoConfig, PreTrainedConfig, PreTrainedModel, ProcessorMixin

import mmkernels.training.model  # noqa: F401 (registers the reference model)
from mmkernels.hf import loading, patch
from mmkernels.hf.checkpoint import Location, take_options
from mmkernels.hf.core.private_transformers import with_new_weights
from mmkernels.hf.families import family_for
from mmkernels.hf.processing import placeholders


class _Loader:
    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """transformers calls this so that saving copies the class's source file. A patched model writes its stub."""


class Model(_Loader, PreTrainedModel):
    """Gives instances of the stock class, patched."""

    @classmethod
    def is_backend_compatible(cls) -> bool:
        """vLLM asks this before it rebuilds a model from transformers' classes, which would drop the methods."""
        raise ValueError(
            "vLLM runs a checkpoint changed by mmkernels.patch only through the plug-in, which takes LLaVA, Idefics3, "
            "SmolVLM, Qwen2.5-VL and Qwen3-VL; serve others with `transformers serve --trust-remote-code`"
        )

    @classmethod
    def from_pretrained(cls, path: Location, **kwargs: Any) -> Any:
        """`path` is the checkpoint, also where the caller named an adapter that was trained on it."""
        adapter_arguments = dict(kwargs.pop("adapter_kwargs", None) or {})
        adapter_path, adapter_name = adapter_arguments.pop("_adapter_model_path", path), kwargs.get("adapter_name")
        model, processor, info = loading.load(path, kwargs)
        hub = loading.hub_arguments(adapter_arguments)
        if adapter_path != path and (adapter := loading.read_adapter(adapter_path, hub)):
            loading.prepare_for(adapter, model, processor, hub)
            model.load_adapter(adapter_path, adapter_name, adapter_kwargs=adapter_arguments)
        return (model, info) if kwargs.get("output_loading_info") else model

    @classmethod
    def _from_config(cls, config: PreTrainedConfig, **kwargs: Any) -> PreTrainedModel:
        config = copy.deepcopy(config)
        options = take_options(config)
        model = with_new_weights(loading.model_class(config), config, **kwargs)
        patch(model, **asdict(options))
        return model


class _Absent:
    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError("config_class")


# It serves every config. transformers 5.17 refuses a model whose `config_class` is anything but the checkpoint's.
Model.config_class = _Absent()


class Processor(_Loader):
    """Gives the stock processor, with the placeholder counts of the checkpoint or adapter beside it."""

    @classmethod
    def from_pretrained(cls, path: Location, **kwargs: Any) -> ProcessorMixin:
        processor, hub = loading.load_processor(path, kwargs), loading.hub_arguments(kwargs)
        adapter = None
        if not loading.find_file(path, CONFIG_NAME, hub):
            if (adapter := loading.read_adapter(path, hub)) is None:
                raise ValueError(
                    f"the processor in {path} follows a patched model, but none is saved there; save the model to the "
                    "same folder, or load the processor with trust_remote_code=False and pass it to mmkernels.patch"
                )
            path, hub = adapter.base, loading.base_arguments(adapter, hub)
        config = AutoConfig.from_pretrained(path, trust_remote_code=False, **hub)
        options = take_options(config)
        placeholders.link(processor, family_for(config, (adapter and adapter.options) or options))
        return processor
