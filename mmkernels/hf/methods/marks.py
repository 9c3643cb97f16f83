"""What each token of a call is: visual or text, a repeated position or a new one, and which prompt it belongs to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from mmkernels.hf.core.state import ModelState
from mmkernels.hf.families.base import Family, Inputs, Layout
from mmkernels.hf.options import Options
from mmkernels.hf.processing.prompt import find_prompt
from mmkernels.hf.processing.turns import find_turns
from mmkernels.ops.positions import repeats_position
from mmkernels.runtime.checks import check_tensor

LAYOUT = "_mmkernels_layout"  # the attribute in which encoded images keep their Layout


class Given(NamedTuple):
    """The arguments that the methods add to a model's own."""

    visual_mask: Tensor | None = None
    frame_ids: Tensor | None = None
    prompt_mask: Tensor | None = None
    prompt_labels: Tensor | None = None  # the labels, which only the outermost forward sees


def split_given(inputs: Inputs) -> tuple[Given, dict[str, Any]]:
    """Our arguments and the stock ones. torch.compile would break its graph after an argument is mutated."""
    given = Given(*[inputs.get(name) for name in Given._fields])
    return given, {name: inputs[name] for name in inputs if name not in Given._fields}


class Marks(NamedTuple):
    """The first five are [B, T]. None means that no token is marked."""

    visual: Tensor | None = None
    image: Tensor | None = None  # the placeholders of each modality that these inputs fill
    video: Tensor | None = None
    repeats: Tensor | None = None
    prompt_rows: Tensor | None = None  # each token's row of `states`
    states: Tensor | None = None  # [rows, width]: prompt vectors
    anchor: Tensor | None = None  # a zero that ties an idle tower to the loss

    def window(self, start: int, batch: int, length: int) -> "Marks":
        """Tokens [start, start + length), padded with text, and each row repeated as generate() does for beams."""

        def cut(mask: Tensor | None) -> Tensor | None:
            if mask is None:
                return None
            padded = torch.nn.functional.pad(mask, (max(-start, 0), max(start, 0) + length))
            return padded[:, max(start, 0) :][:, :length].repeat_interleave(batch // mask.shape[0], dim=0)

        masks = cut(self.visual), cut(self.image), cut(self.video), cut(self.repeats), cut(self.prompt_rows)
        return Marks(*masks, self.states)


class FixedMarks(NamedTuple):
    """Marks that were made from a whole prompt, for forwards that see only a part of it or no ids at all."""

    family: Family
    marks: Marks
    offset: int  # where the marks begin in the cache
    soft_tokens: int  # how many tokens PEFT puts before the prompt
    to_encode: set[str]  # the modalities whose pixels have yet to be encoded

    def for_step(self, inputs: Inputs) -> Marks:
        """What follows the prompt is text."""
        marks, tokens = self.marks, tokens_of(inputs)
        is_text = inputs.get("inputs_embeds") is None and not self.family.modalities(inputs)
        if tokens is None or is_text or (marks.visual is None and marks.repeats is None):
            return Marks()
        return marks.window(cached_length(inputs) - self.offset, *tokens.shape)


def cache_of(inputs: Mapping[str, Any]) -> Cache | None:
    """The argument and the output field have two names across the supported releases."""
    return inputs.get("cache") if inputs.get("cache") is not None else inputs.get("past_key_values")


def cached_length(inputs: Inputs) -> int:
    cache = cache_of(inputs)
    return 0 if cache is None else int(cache.get_seq_length())


def tokens_of(inputs: Inputs) -> Tensor | None:
    """A [B, T] tensor with the shape and device of the call's tokens."""
    return inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"][..., 0]


def mark_tokens(
    state: ModelState, base: PreTrainedModel, inputs: Inputs, given: Given, cached: int = 0, generating: bool = False
) -> Marks:
    """The marks of one call. The cache already holds its first `cached` tokens."""
    family, tokens = state.family, tokens_of(inputs)
    options, modalities = family.options, family.modalities(inputs)
    ids = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else None
    if tokens is None or (ids is not None and not modalities and given.visual_mask is given.frame_ids is None):
        return Marks()
    has_pixels = any([inputs.get(key) is not None for key in family.inputs.values()])  # noqa: C419 (for torch.compile)
    if ids is None:
        _require_marks(options, given, has_pixels)

    is_new = torch.arange(tokens.shape[1], device=tokens.device) >= cached
    masks = {} if ids is None else {name: (ids == family.token_id(name)) & is_new for name in modalities}
    placed = torch.stack(list(masks.values())).any(0) if masks else None
    if given.visual_mask is not None:
        check_tensor("visual_mask", given.visual_mask, tokens.shape, tokens, (torch.bool,))
    marks = Marks(placed if given.visual_mask is None else given.visual_mask, masks.get("image"), masks.get("video"))

    if options.frame_positions and given.frame_ids is not None:
        check_tensor("frame_ids", given.frame_ids, tokens.shape, tokens, (torch.int64, torch.int32))
        marks = marks._replace(repeats=repeats_position(given.frame_ids))
    elif options.frame_positions and masks:
        repeats = [_continues_frame(mask, _layout(family, name, inputs)) for name, mask in masks.items()]
        marks = marks._replace(repeats=torch.stack(repeats).any(0))

    if options.prompt_cls and has_pixels and ids is not None and placed is not None:
        position_ids = inputs.get("position_ids")
        if position_ids is not None and position_ids.dim() == 3:  # of four rows of 3D positions, the first is plain
            position_ids = position_ids[0] if position_ids.shape[0] == 4 else None
        prompt = find_prompt(
            state.chat,
            ids,
            placed,
            attention_mask=inputs.get("attention_mask"),
            position_ids=position_ids,
            prompt_mask=given.prompt_mask,
            labels=inputs.get("labels") if given.prompt_labels is None else given.prompt_labels,
            past=cached_length(inputs) - cached,
            cached=cached,
            generating=generating,
        )
        placeholders = torch.stack([ids == family.token_id(name) for name in family.inputs]).any(0)
        pack = state.packs_prompts and torch.compiler.is_compiling()
        turns = find_turns(ids, prompt, placeholders, placed, position_ids, pack=pack)
        marks = marks._replace(prompt_rows=turns.last, states=family.encode_prompts(base, turns))
    return marks


def _layout(family: Family, modality: str, inputs: Inputs) -> Layout:
    """Images that come encoded, as they do to a draft model, may come without their sizes."""
    layout = getattr(family.encoded(inputs).get(modality), LAYOUT, None)
    return family.layout(modality, inputs) if layout is None else layout


def _continues_frame(placeholders: Tensor, layout: Layout) -> Tensor:
    """True after a frame's first placeholder and up to its last, and so also on the row breaks between them."""
    flat = placeholders.flatten().long()
    earlier = flat.cumsum(0) - flat
    return (~layout.starts_frame(earlier) & (earlier < flat.sum())).view_as(placeholders)


def _require_marks(options: Options, given: Given, has_pixels: bool) -> None:
    """Embeddings don't say which tokens are visual, and a guess would be silently wrong."""
    if options.visual_experts and given.visual_mask is None:
        raise ValueError("with inputs_embeds, visual_experts needs visual_mask, bool [B, T]; all False for text")
    if options.frame_positions and given.frame_ids is None:
        raise ValueError("with inputs_embeds, frame_positions needs frame_ids, [B, T]; all -1 for text")
    if options.prompt_cls and has_pixels:
        raise ValueError("prompt_cls reads the prompt from input_ids, so it can't encode images for inputs_embeds")
