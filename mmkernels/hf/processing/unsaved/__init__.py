"""Stands in a config's `_name_or_path` once `patch` has made the model differ from the folder that it came from.

TRL rebuilds its reference model, and a processor that it wasn't given, from that name, and would get stock ones.
Loading either from here fails with advice. It is a real folder so that model cards name no base model.
"""

from pathlib import Path
from typing import Any, NoReturn

from transformers import AutoProcessor, PreTrainedConfig

FOLDER = str(Path(__file__).parent)


class UnsavedConfig(PreTrainedConfig):
    """Only a key under which to register the processor."""


class UnsavedProcessor:
    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "the model was changed by mmkernels.patch, so the processor in its folder no longer fits it; "
            "pass the patched processor as processing_class"
        )


AutoProcessor.register(UnsavedConfig, UnsavedProcessor)
