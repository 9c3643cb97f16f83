"""Makes one processor's placeholders follow a model's merger, and has it emit a prompt_mask.

Python looks `__call__` up on the class, so the instance gets a subclass of the same name. The stock class is untouched.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin
from transformers.processing_utils import MultiModalData

from mmkernels.hf import saving
from mmkernels.hf.core.state import STATE
from mmkernels.hf.processing.answers import Chat
from mmkernels.hf.processing.prompt import add_prompt_mask

if TYPE_CHECKING:
    from mmkernels.hf.families.base import Family
    from mmkernels.hf.families.varying import VaryingGrids

    class _Stock(ProcessorMixin): ...

else:
    _Stock = object  # the stock class comes second in the subclass that `link` makes

Sizes = Sequence[Sequence[int]]


class Patched(_Stock):
    """The default: every view is a run of placeholders of one length, which the merger shortens."""

    _mmkernels: "Family"
    _mmkernels_chat: Chat
    stock_class: type[ProcessorMixin]
    image_token: str
    tokenizer: PreTrainedTokenizerBase

    def __call__(self, *args: Any, **kwargs: Any) -> BatchFeature:
        inputs, family = super().__call__(*args, **kwargs), self._mmkernels
        if family.options.prompt_cls:
            placeholder_ids = [family.token_id(modality) for modality in family.inputs]
            add_prompt_mask(self._mmkernels_chat, inputs, placeholder_ids, args, kwargs)
        return inputs

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        if self._mmkernels.options.prompt_cls:
            self._mmkernels_chat.remember(super().apply_chat_template, *args, **kwargs)
        return super().apply_chat_template(*args, **kwargs)

    def prompt_text(self, messages: list[dict[str, Any]]) -> str:
        """The text after which the model answers the last of these turns."""
        if not self.chat_template:
            raise ValueError("the model's processor has no chat template")
        return self.apply_chat_template(messages, add_generation_prompt=True)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> list[str]:
        return saving.save_processor(self, super().save_pretrained, *args, **kwargs)

    def _merge_runs(self, text: str, token: str) -> str:
        merged_count = self._mmkernels.merged_count
        return re.sub(f"(?:{re.escape(token)})+", lambda run: token * merged_count(len(run[0]) // len(token)), text)

    def _saved_per_view(self) -> int:
        return self._mmkernels.stock_tokens_per_view() - self._mmkernels.tokens_per_view()

    def replace_image_token(self, *args: Any, **kwargs: Any) -> str:
        token = self.tokenizer.convert_ids_to_tokens(self._mmkernels.token_id("image"))
        return self._merge_runs(super().replace_image_token(*args, **kwargs), token)

    def replace_video_token(self, *args: Any, **kwargs: Any) -> str:
        """Frames that are encoded as images."""
        return self._merge_runs(super().replace_video_token(*args, **kwargs), self.image_token)

    def _get_num_multimodal_tokens(self, *args: Any, **kwargs: Any) -> MultiModalData:
        counts = super()._get_num_multimodal_tokens(*args, **kwargs)
        if counts.num_image_tokens is not None and self._mmkernels.merger.window != (1, 1):
            saved, pairs = self._saved_per_view(), zip(counts.num_image_tokens, counts.num_image_patches, strict=True)
            counts.num_image_tokens = [count - views * saved for count, views in pairs]
        return counts

    def __reduce__(self) -> tuple[object, ...]:
        """For data loader workers, since pickle can't find the subclass by its name."""
        return _new_patched, (self._mmkernels.processor_mixin, self.stock_class), vars(self)


class PatchedForGrids(Patched):
    """For views of any size. The stock methods count the placeholders, as if each view had its merged grid."""

    _mmkernels: "VaryingGrids"

    def replace_image_token(self, image_inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> str:
        merged = self._mmkernels.with_merged_grids(image_inputs)
        return self.stock_class.replace_image_token(self, merged, *args, **kwargs)

    def replace_video_token(self, video_inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> str:
        merged = self._mmkernels.with_merged_grids(video_inputs)
        return self.stock_class.replace_video_token(self, merged, *args, **kwargs)

    def _get_num_multimodal_tokens(
        self, image_sizes: Sizes | None = None, video_sizes: Sizes | None = None, **kwargs: Any
    ) -> MultiModalData:
        """The stock method gives no grids, so they come from running the processors on blank inputs."""
        videos = {} if video_sizes is None else {"video_sizes": video_sizes}
        counts = self.stock_class._get_num_multimodal_tokens(self, image_sizes, **videos, **kwargs)
        for modality, sizes in (("image", image_sizes), ("video", video_sizes)):
            stock_counts = getattr(counts, f"num_{modality}_tokens")
            if sizes is not None and stock_counts is not None and self._mmkernels.merger.window != (1, 1):
                pairs = zip(stock_counts, sizes, strict=True)
                merged = [self._count_merged(modality, size, count, kwargs) for count, size in pairs]
                setattr(counts, f"num_{modality}_tokens", merged)
        return counts

    def _count_merged(self, modality: str, size: Sequence[int], stock_count: int, options: dict[str, Any]) -> int:
        return sum(self._mmkernels.view_lengths(modality, self._process_blank(modality, size, options)))

    def _process_blank(self, modality: str, size: Sequence[int], options: dict[str, Any]) -> BatchFeature:
        blank = torch.zeros(*size[:-2], 3, *size[-2:], dtype=torch.uint8)
        return getattr(self, f"{modality}_processor")([blank], **{**options, "return_tensors": "pt"})


@cache
def _subclass(mixin: type, stock: type) -> type[Patched]:
    return type(stock.__name__, (mixin, stock), {"stock_class": stock, "__module__": stock.__module__})


def _new_patched(mixin: type, stock: type) -> Patched:
    return object.__new__(_subclass(mixin, stock))


def link(processor: ProcessorMixin, family: "Family") -> Chat:
    """Make the processor follow the family's options from now on. Returns how it writes conversations."""
    chat = vars(processor).get("_mmkernels_chat") or Chat(processor)
    unlink(processor)
    vars(processor).update({STATE: family, "_mmkernels_chat": chat})
    mixin: type = family.processor_mixin
    stock: type = type(processor)
    processor.__class__ = _subclass(mixin, stock)
    family.read_processor(processor)
    return chat


def unlink(processor: object) -> None:
    if isinstance(processor, Patched):
        del processor._mmkernels, processor._mmkernels_chat
        processor.__class__ = processor.stock_class
