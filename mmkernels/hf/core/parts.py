from typing import Any


def model_type(config: Any) -> str:
    """The type of the config's class. Files often overwrite the instance's: SmolVLM's tower says "idefics3"."""
    return getattr(type(config), "model_type", "")
