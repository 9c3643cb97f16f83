"""The checkpoint format: a stock checkpoint whose config.json also holds the options.

Stock `from_pretrained` would drop the new weights and options with at most a warning. So the LLM's activation is saved
as a sentence, which stops any loader from building the model and appears in its error. `auto_map` sends the Auto
classes to a stub that calls this package, and `architectures` names a class that transformers lacks, so that TRL and
vLLM look further. The real values go with the options. The config itself still loads, and so does the tokenizer.
"""

import json
from dataclasses import asdict, fields
from os import PathLike
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from mmkernels.hf.options import Options

Location = str | PathLike[str]

FORMAT = 1
KEY = "mmkernels"
PREFIX = "MMKernels"  # before the name of a class that must not be taken for the stock one
GUARD = (
    "This checkpoint was changed by mmkernels.patch. Load it with mmkernels.from_pretrained, "
    "or with an Auto class and trust_remote_code=True."
)
STUB = "modeling_mmkernels"
_STUB_SOURCE = '''"""Loads this checkpoint through the installed mmkernels package."""

from mmkernels.auto import Model, Processor

__all__ = ["Model", "Processor"]
'''
_ACTIVATIONS = ("hidden_activation", "hidden_act")
_AUTO_CLASSES = {
    "AutoModel": "MODEL_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
}


def is_ours(kind: type) -> bool:
    """Whether the class is a part of the reference model, which needs this package whatever its options."""
    return kind.__module__.startswith("mmkernels.")


def record_options(options: Options) -> dict[str, Any]:
    return {"format": FORMAT, "options": asdict(options)}


def read_options(record: dict[str, Any] | None) -> Options:
    """The inverse of `record_options`. Stock files have no record."""
    if record is None:
        return Options()
    unknown = set(record.get("options", ())) - {field.name for field in fields(Options)}
    if record.get("format") != FORMAT or unknown:
        raise ValueError(
            f"the checkpoint has mmkernels format {record.get('format')} and unknown options {sorted(unknown)}, "
            f"but this release reads format {FORMAT}; upgrade mmkernels"
        )
    return Options(**{**record["options"], "merge_window": tuple(record["options"]["merge_window"])})


def write_stub(folder: Location) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, f"{STUB}.py").write_text(_STUB_SOURCE, encoding="utf-8")


def write_config(model: PreTrainedModel, config: PreTrainedConfig, options: Options, folder: Location) -> None:
    """Write config.json and the stub. `config` is a copy of the model's, which this changes."""
    record = record_options(options) | {"architecture": config.architectures[0]}
    text = config.get_text_config()
    if activation := _activation_name(text):
        record["activation"] = getattr(text, activation)
        setattr(text, activation, GUARD)
    else:  # the name of the weights' file stops a loader as well
        config.transformers_weights = GUARD
    saved = json.loads(config.to_json_string())

    # Servers decide by the model type what a model can do, so ours is saved under the type of its stock class.
    stock: type[PreTrainedConfig] = next(kind for kind in type(config).__mro__ if not is_ours(kind))
    if stock is not type(config):
        record["model_type"], saved["model_type"] = saved["model_type"], stock.model_type
    saved["architectures"] = [PREFIX + record["architecture"]]
    saved["auto_map"] = saved.get("auto_map", {}) | {
        auto: f"{STUB}.Model"
        for auto, mapping in _AUTO_CLASSES.items()
        if isinstance(model, getattr(transformers, mapping).get(stock, ()))
    }
    write_stub(folder)
    content = json.dumps(saved | {KEY: record}, indent=2, sort_keys=True)
    Path(folder, transformers.CONFIG_NAME).write_text(content + "\n", encoding="utf-8")


def take_options(config: PreTrainedConfig) -> Options:
    """Turn a loaded config back into a stock one, in place, and return the options that it held."""
    record = vars(config).pop(KEY, None)
    options = read_options(record)
    if record is None:
        return options
    lift_guard(config, record)
    if "architecture" in record:  # version 0.1.0 wrote no stub
        config.architectures = [record["architecture"]]
        others = {auto: name for auto, name in vars(config).pop("auto_map").items() if not name.startswith(STUB)}
        if others:
            config.auto_map = others
    if "model_type" in record:
        if record["model_type"] not in transformers.CONFIG_MAPPING:
            raise ValueError(f"the model type {record['model_type']!r} is unknown; use mmkernels.from_pretrained")
        config.__class__ = transformers.CONFIG_MAPPING[record["model_type"]]
        vars(config).pop("model_type", None)
    return options


def lift_guard(config: PreTrainedConfig, record: dict[str, Any]) -> None:
    if "activation" in record:
        text = config.get_text_config()
        setattr(text, _activation_name(text), record["activation"])
    else:
        vars(config).pop("transformers_weights", None)


def _activation_name(text_config: PreTrainedConfig) -> str:
    return next((name for name in _ACTIVATIONS if isinstance(vars(text_config).get(name), str)), "")
