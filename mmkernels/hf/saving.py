"""The checkpoint format: a stock checkpoint whose config.json also holds the options.

Stock `from_pretrained` would drop the new weights and options with at most a warning. So the LLM's activation
is saved as a sentence, which stops any loader from building the model and appears in its error. The activation's real
name goes with the options. The config itself still loads, and so do the tokenizer and the processor.
"""

from dataclasses import asdict, fields
from typing import Any

from mmkernels.hf.methods.forwards import STATE
from mmkernels.hf.options import Options

FORMAT = 1
KEY = "mmkernels"
GUARD = "This checkpoint was changed by mmkernels.patch. Load it with mmkernels.from_pretrained."


def save_pretrained(model: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    options = getattr(model, STATE).current_options()
    if not options.methods:  # the stock model, for any loader
        return stock(*args, **kwargs)
    config, text = vars(model.config), vars(model.config.get_text_config())
    config[KEY] = {"format": FORMAT, "options": asdict(options), "activation": text[_guarded(text)]}
    text[_guarded(text)] = GUARD
    try:
        return stock(*args, **kwargs)
    finally:
        text[_guarded(text)] = config.pop(KEY)["activation"]


def save_part(part: Any, stock: Any, family: Any, *args: Any, **kwargs: Any) -> Any:
    """For the models inside a patched one, whose own checkpoints would hold no options and no guard."""
    if methods := family.current_options().methods:
        raise ValueError(f"this {type(part).__name__} would load without {', '.join(methods)}; save the whole model")
    return stock(*args, **kwargs)


def _guarded(text_config: dict[str, Any]) -> str:
    return "hidden_activation" if "hidden_activation" in text_config else "hidden_act"


def take_options(config: dict[str, Any]) -> Options:
    """Turn a saved config back into a stock one, and return the options it held."""
    saved = config.pop(KEY, None)
    if saved is None:
        return Options()
    unknown = set(saved.get("options", ())) - {field.name for field in fields(Options)}
    if saved.get("format") != FORMAT or unknown:
        raise ValueError(
            f"the checkpoint has mmkernels format {saved.get('format')} and unknown options {sorted(unknown)}, "
            f"but this release reads format {FORMAT}; upgrade mmkernels"
        )
    text = config.get("text_config", config)
    text[_guarded(text)] = saved["activation"]
    return Options(**{**saved["options"], "merge_window": tuple(saved["options"]["merge_window"])})
