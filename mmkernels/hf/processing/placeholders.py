"""Makes one processor's placeholders follow a model's merger, and has it emit a prompt_mask.

Python looks `__call__` up on the class, so the instance gets a subclass of the same name. The stock class is untouched,
and the processor saves the same files as before.
"""

import re
from functools import cache
from typing import Any

import numpy as np
import torch

from mmkernels.hf import saving
from mmkernels.hf.processing.answers import answer_mask, chat_markers

LINK = "_mmkernels"  # the processor's attribute that holds the model's Family


class Patched:
    """The default: every view is a run of placeholders of one length, which the merger shortens."""

    _mmkernels: Any
    stock_class: type
    image_token: str
    tokenizer: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = super().__call__(*args, **kwargs)  # type: ignore[misc]
        if self._mmkernels.options.prompt_cls and "input_ids" in inputs:
            inputs["prompt_mask"] = self._prompt_mask(inputs["input_ids"], inputs.get("attention_mask"))
        return inputs

    def _prompt_mask(self, ids: Any, attention_mask: Any) -> Any:
        markers, rows = chat_markers(self), []
        for index, row in enumerate(ids if isinstance(ids, list) else ids.tolist()):
            real = True if attention_mask is None else np.asarray(attention_mask[index], dtype=bool)
            rows.append((~np.array(answer_mask(self.tokenizer, row, markers), dtype=bool) & real).tolist())
        return rows if isinstance(ids, list) else torch.tensor(rows) if torch.is_tensor(ids) else np.array(rows)

    def _merge_runs(self, text: str, token: str) -> str:
        merged_count = self._mmkernels.merged_count
        return re.sub(f"(?:{re.escape(token)})+", lambda run: token * merged_count(len(run[0]) // len(token)), text)

    def _saved_per_view(self) -> int:
        return self._mmkernels.stock_tokens_per_view() - self._mmkernels.tokens_per_view()

    def replace_image_token(self, *args: Any, **kwargs: Any) -> str:
        token = self.tokenizer.convert_ids_to_tokens(self._mmkernels.token_id("image"))
        return self._merge_runs(super().replace_image_token(*args, **kwargs), token)  # type: ignore[misc]

    def replace_video_token(self, *args: Any, **kwargs: Any) -> str:
        """Frames that are encoded as images."""
        return self._merge_runs(super().replace_video_token(*args, **kwargs), self.image_token)  # type: ignore[misc]

    def _get_num_multimodal_tokens(self, *args: Any, **kwargs: Any) -> Any:
        counts = super()._get_num_multimodal_tokens(*args, **kwargs)  # type: ignore[misc]
        if counts.num_image_tokens is not None:
            saved, pairs = self._saved_per_view(), zip(counts.num_image_tokens, counts.num_image_patches, strict=True)
            counts.num_image_tokens = [count - views * saved for count, views in pairs]
        return counts

    def save_pretrained(self, *args: Any, **kwargs: Any) -> list[str]:
        return saving.save_processor(self, super().save_pretrained, *args, **kwargs)  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        """For data loader workers, since pickle can't find the subclass by its name."""
        return _new_patched, (self._mmkernels.processor_mixin, self.stock_class), vars(self)


@cache
def _subclass(mixin: type, stock: type) -> type:
    return type(stock.__name__, (mixin, stock), {"stock_class": stock, "__module__": stock.__module__})


def _new_patched(mixin: type, stock: type) -> Any:
    return object.__new__(_subclass(mixin, stock))


def link(processor: Any, family: Any) -> None:
    unlink(processor)
    setattr(processor, LINK, family)
    stock: type = type(processor)
    processor.__class__ = _subclass(family.processor_mixin, stock)


def unlink(processor: Any) -> None:
    if isinstance(processor, Patched):
        processor.__class__ = processor.stock_class
        delattr(processor, LINK)
