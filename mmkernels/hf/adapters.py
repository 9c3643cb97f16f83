"""PEFT adapters of patched models: they carry the options and the new weights, and refuse any other model.

PEFT ignores settings and weights that it doesn't know, so a stock model would take such an adapter and be another
model. The saved `target_modules` is therefore a sentence, which matches nothing and appears in PEFT's error. The real
targets go with the options into `auto_mapping`, and a model that is patched alike puts them back.

No class of PEFT's is changed. Its wrappers around a patched model get overrides of their own.
"""

import gc
import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from mmkernels.hf.checkpoint import KEY, Location, read_options, record_options
from mmkernels.hf.core.overrides import override
from mmkernels.hf.core.state import options_of
from mmkernels.hf.options import Options
from mmkernels.hf.speed import lora

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from peft.tuners.tuners_utils import BaseTuner

GUARD = "This adapter was trained on a model changed by mmkernels.patch. Load it with mmkernels.from_pretrained."
NEW_WEIGHT = re.compile(r"(^|\.)([qkvo]+_expert|prompt_adapter)(\.|$)")
# vLLM's own LoRA loader takes no notice of the targets, but refuses any modules_to_save.
_GUARDED = {"target_modules": [GUARD], "modules_to_save": [GUARD], "target_parameters": None, "feedforward_modules": []}
FOLLOWERS: list[Callable[[nn.Module, PreTrainedModel], None]] = []  # also called once for each wrapper of a model


def follow(model: PreTrainedModel) -> None:
    """Take charge of the PEFT wrappers that are already around `model`, which holds no reference to them."""
    # The search is slow, so it is made only if PEFT may have been here: it freezes the weights that it finds.
    may_be_wrapped = hasattr(model, "peft_config") or not all(weight.requires_grad for weight in model.parameters())
    if (kinds := _wrapper_classes()) and (options_of(model) or Options()).methods and may_be_wrapped:
        for wrapper in [found for found in gc.get_objects() if issubclass(type(found), kinds)]:
            for name, child in wrapper.named_children():
                if _inner_model(child) is model:
                    _on_wrapping(wrapper, name, child)


def _wrapper_classes() -> tuple[type[nn.Module], ...]:
    peft = sys.modules.get("peft")
    return () if peft is None else (peft.PeftModel, peft.tuners.tuners_utils.BaseTuner)


def _inner_model(module: nn.Module) -> nn.Module:
    return module if isinstance(module, PreTrainedModel) else getattr(module, "model", module)


def _on_wrapping(wrapper: nn.Module, name: str, child: nn.Module) -> None:
    """torch calls this when any module gets a child, which is the only sign that PEFT wraps a model or a layer."""
    if name == "base_layer" and child is not None:
        lora.follow(wrapper, child)
    if name not in ("model", "base_model") or not isinstance(wrapper, _wrapper_classes()):
        return
    if options_of(model := _inner_model(child)) is None:
        return
    method, function = ("save_pretrained", _save) if name == "base_model" else ("inject_adapter", _inject)
    if hasattr(type(wrapper), method) and method not in vars(wrapper):
        override(wrapper, method, function, model)
        for follower in FOLLOWERS:
            follower(wrapper, model)


register_module_module_registration_hook(_on_wrapping)


def unguard(saved: dict[str, Any]) -> Options | None:
    """Turn an adapter's settings back into PEFT's own, in place. Returns their options, if they have any."""
    mapping = saved.get("auto_mapping") or {}
    if KEY not in mapping:
        return None
    options = read_options(mapping[KEY])
    saved.update(mapping[KEY]["settings"])
    saved["auto_mapping"] = {name: value for name, value in mapping.items() if name != KEY} or None
    return options


def _inject(
    tuner: "BaseTuner", stock: Callable[..., None], patched: PreTrainedModel, /, *args: Any, **kwargs: Any
) -> None:
    config: PeftConfig
    for config in tuner.peft_config.values():
        if options := unguard(settings := dict(vars(config))):
            _check_same_methods(options, options_of(patched) or Options())
            vars(config).update(settings)
            config.__post_init__()
            if len(tuner.peft_config) > 1:
                tuner.register_load_state_dict_pre_hook(_refuse_other_new_weights)
    _dequantise_new_weights(patched)
    stock(*args, **kwargs)


def _check_same_methods(wanted: Options, found: Options) -> None:
    differing = [name for name, value in asdict(wanted).items() if value != getattr(found, name)]
    if differing := [name for name in differing if name != "labelled_loss"]:
        trained, given = (", ".join(f"{name}={getattr(side, name)}" for name in differing) for side in (wanted, found))
        raise ValueError(
            f"the adapter was trained with {trained}, but this model has {given}; "
            "patch the model alike first, or load the adapter with mmkernels.from_pretrained"
        )


def load_whole(model: PreTrainedModel, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """transformers' `load_adapter` only logs the weights that it can't place, as 5.17 can't `modules_to_save`."""
    before = set(getattr(model, "peft_config", ()))
    info = stock(*args, **kwargs)
    if missing := sorted(getattr(info, "missing_keys", ())):
        if added := sorted(set(model.peft_config) - before):
            model.delete_adapter(added)
        raise ValueError(
            f"transformers' load_adapter left {len(missing)} of the adapter's weights unloaded, such as {missing[0]}; "
            "load the adapter with mmkernels.from_pretrained"
        )
    return info


def _dequantise_new_weights(model: PreTrainedModel) -> None:
    """torchao's `quantize_` takes every linear layer, and its weights get no gradient."""
    for name, weight in list(model.named_parameters()):
        if NEW_WEIGHT.search(name) and type(weight).__module__.startswith("torchao."):
            owner, _, attribute = name.rpartition(".")
            model.get_submodule(owner).register_parameter(attribute, nn.Parameter(weight.dequantize()))


def _shared_new_weights(model: nn.Module) -> dict[str, Tensor]:
    """The new weights that belong to no adapter, and so are not among those that PEFT saves."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    weights: dict[str, Tensor] = {}

    def collect(module: nn.Module, path: str) -> None:
        if isinstance(module, BaseTunerLayer):
            collect(module.base_layer, f"{path}base_layer.")
        elif not isinstance(module, ModulesToSaveWrapper):
            if NEW_WEIGHT.search(path):
                weights.update({path + name: weight for name, weight in module.named_parameters(recurse=False)})
            for name, child in module.named_children():
                is_torch_wrapper = name in ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")
                collect(child, path if is_torch_wrapper else f"{path}{name}.")

    collect(model, "")
    return weights


def _refuse_other_new_weights(tuner: "BaseTuner", incoming: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, weight in _shared_new_weights(tuner).items():
        if prefix + name in incoming and not torch.equal(incoming[prefix + name].to(weight), weight):
            raise ValueError(
                f"this adapter would change {name}, which the adapters already loaded use too; load it into a model "
                "of its own, or train each adapter with modules_to_save=report.new_modules"
            )


def _save(
    wrapper: "PeftModel",
    stock: Callable[..., None],
    patched: PreTrainedModel,
    /,
    save_directory: Location,
    safe_serialization: bool = True,
    selected_adapters: Sequence[str] | None = None,
    save_embedding_layers: str | bool = "auto",
    is_main_process: bool = True,
    *args: Any,
    **kwargs: Any,
) -> None:
    stock(
        save_directory, safe_serialization, selected_adapters, save_embedding_layers, is_main_process, *args, **kwargs
    )
    options = options_of(patched) or Options()
    if not options.methods:
        return
    weights = _gather(wrapper, kwargs.get("state_dict"))
    if is_main_process:
        for name in wrapper.peft_config if selected_adapters is None else selected_adapters:
            _complete(Path(save_directory, "" if name == "default" else name), options, weights, safe_serialization)


def save_from_model(
    model: PreTrainedModel, stock: Callable[..., None], folder: Location, *args: Any, **kwargs: Any
) -> None:
    """For an adapter that transformers' `add_adapter` or `load_adapter` put into the model, with no wrapper."""
    if args or kwargs.get("push_to_hub"):
        raise ValueError("pass save_pretrained's options by name, and upload an adapter with model.push_to_hub")
    stock(folder, **kwargs)
    prefix = "base_model.model." if kwargs.get("save_peft_format", True) else ""
    weights = {prefix + name: weight for name, weight in _gather(model, kwargs.get("state_dict")).items()}
    options = options_of(model) or Options()
    if options.methods and model.should_save_on_this_rank(kwargs.get("is_main_process", True)):
        _complete(Path(folder), options, weights, True)


def _gather(model: nn.Module, state_dict: dict[str, Tensor] | None) -> dict[str, Tensor]:
    """Under FSDP and ZeRO, Trainer passes the gathered weights as `state_dict`."""
    weights = {name: (state_dict or {}).get(name, weight) for name, weight in _shared_new_weights(model).items()}
    return {
        name: (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach().cpu().contiguous()
        for name, weight in weights.items()
    }


def _complete(folder: Path, options: Options, weights: dict[str, Tensor], safe_serialization: bool) -> None:
    """Add the guard, the options and the new weights to the files that PEFT has written."""
    saved = json.loads((folder / ADAPTER_CONFIG_NAME).read_text(encoding="utf-8"))
    # Prompt learning has no targets. Its guard is a task type, which only mmkernels.from_pretrained gets past.
    guards: dict[str, object] = {"task_type": GUARD}
    if "target_modules" in saved:
        guards = {name: guard for name, guard in _GUARDED.items() if name in saved}
    record = record_options(options) | {"settings": {name: saved[name] for name in guards}}
    saved |= guards | {"auto_mapping": (saved.get("auto_mapping") or {}) | {KEY: record}}
    (folder / ADAPTER_CONFIG_NAME).write_text(json.dumps(saved, indent=2), encoding="utf-8")
    if not weights:
        return
    path = folder / (ADAPTER_SAFE_WEIGHTS_NAME if safe_serialization else ADAPTER_WEIGHTS_NAME)
    partial = path.with_suffix(".partial")
    if safe_serialization:
        save_file(load_file(path) | weights, partial, metadata={"format": "pt"})
    else:
        torch.save(torch.load(path, weights_only=True) | weights, partial)
    partial.replace(path)
