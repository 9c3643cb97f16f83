"""PaliGemma reads its prompt in both directions, and takes the answer as the processor's `suffix`."""

from typing import Any

import numpy as np
from torch import Tensor
from transformers import BatchFeature

from mmkernels.hf.families.base import Family
from mmkernels.hf.processing.placeholders import Patched


class PaliGemmaProcessor(Patched):
    def prompt_text(self, messages: list[dict[str, Any]]) -> str:
        """It has no chat template: the images come first, and then all the text."""
        if self.chat_template:
            return super().prompt_text(messages)
        parts = [part for message in messages for part in message["content"]]
        texts = [part["text"].strip() for part in parts if "text" in part]
        return self.image_token * (len(parts) - len(texts)) + " ".join(filter(None, texts))

    def __call__(self, *args: Any, **kwargs: Any) -> BatchFeature:
        inputs = super().__call__(*args, **kwargs)
        if "prompt_mask" in inputs and not self.chat_template:  # the token types then say where the prompt ends
            types, real = inputs["token_type_ids"], inputs["attention_mask"]
            if isinstance(types, list):
                rows = zip(types, real, strict=True)
                inputs["prompt_mask"] = [(np.equal(row, 0) & np.equal(kept, 1)).tolist() for row, kept in rows]
            else:
                inputs["prompt_mask"] = (types == 0) & (real == 1)
        return inputs


class PaliGemma(Family):
    name = "PaliGemma"
    model_types = ("paligemma",)
    processor_mixin = PaliGemmaProcessor
    answer_token_type = 1

    def prompt_arguments(self, positions: Tensor) -> dict[str, Any]:
        return {"position_ids": positions, "is_causal": True}  # or the text would see the padding after it
