"""What each token of a call is: visual or text, a repeated position or a new one, and which prompt it belongs to."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmkernels.hf.methods import prompts
from mmkernels.ops.positions import repeats_position
from mmkernels.runtime.checks import check_tensor


class Marks(NamedTuple):
    """All but `states` are [B, T]."""

    visual: Tensor | None
    image: Tensor | None = None  # the placeholders of each modality that these inputs fill
    video: Tensor | None = None
    repeats: Tensor | None = None
    prompt_rows: Tensor | None = None  # each token's row of `states`
    states: Tensor | None = None

    def window(self, start: int, batch: int, length: int) -> "Marks":
        """Tokens [start, start + length), padded with text, and each row repeated as generate() does for beams."""

        def cut(mask: Tensor | None) -> Tensor | None:
            if mask is None:
                return None
            padded = torch.nn.functional.pad(mask, (0, start + length))
            return padded[:, start : start + length].repeat_interleave(batch // mask.shape[0], dim=0)

        visual, image, video, repeats, prompt_rows = [cut(mask) for mask in self[:5]]
        return Marks(visual, image, video, repeats, prompt_rows, self.states)


def cache_of(inputs: Any) -> Any:
    """The argument and the output field have two names across the supported releases."""
    return inputs.get("cache") if inputs.get("cache") is not None else inputs.get("past_key_values")


def cached_length(inputs: dict[str, Any]) -> int:
    cache = cache_of(inputs)
    return 0 if cache is None else int(cache.get_seq_length())


def tokens_of(inputs: dict[str, Any]) -> Tensor | None:
    """A [B, T] tensor with the shape and device of the call's tokens."""
    return inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"][..., 0]


def mark_tokens(family: Any, base: Any, inputs: dict[str, Any], given: dict[str, Any], cached: int = 0) -> Marks:
    """`given` holds the caller's visual_mask, frame_ids and prompt_mask. The first `cached` tokens are done."""
    options, tokens = family.options, tokens_of(inputs)
    ids = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else None
    visual, frame_ids = given["visual_mask"], given["frame_ids"]
    modalities = family.modalities(inputs)
    if (
        tokens is None
        or not options.methods
        or (ids is not None and not modalities and visual is None and frame_ids is None)
    ):
        return Marks(None)
    if ids is None:
        _require_marks(options, given, bool(modalities))

    is_new = torch.arange(tokens.shape[1], device=tokens.device) >= cached
    masks = {} if ids is None else {name: (ids == family.token_id(name)) & is_new for name in modalities}
    placed = None
    for mask in masks.values():
        placed = mask if placed is None else placed | mask
    if visual is not None:
        check_tensor("visual_mask", visual, tokens.shape, tokens, (torch.bool,))
    marks = Marks(placed if visual is None else visual, masks.get("image"), masks.get("video"))

    if options.frame_positions and frame_ids is not None:
        check_tensor("frame_ids", frame_ids, tokens.shape, tokens, (torch.int64, torch.int32))
        marks = marks._replace(repeats=repeats_position(frame_ids))
    elif options.frame_positions and masks:
        repeats = torch.zeros_like(tokens, dtype=torch.bool)
        for name, mask in masks.items():
            ordinal = mask.flatten().cumsum(0).view_as(mask) - 1
            repeats = repeats | (mask & ~family.layout(name, inputs).starts_frame(ordinal))
        marks = marks._replace(repeats=repeats)

    if options.prompt_cls and ids is not None and placed is not None:
        real = prompts.real_tokens(ids, inputs.get("attention_mask"))
        prompt = real & (is_new if given["prompt_mask"] is None else prompts.fit_mask(given["prompt_mask"], ids, 0))
        placeholders = placed
        for name in family.inputs:
            placeholders = placeholders | (ids == family.token_id(name))
        turns = prompts.find_turns(ids, prompt, placeholders, placed, inputs.get("position_ids"))
        marks = marks._replace(prompt_rows=turns.last, states=family.encode_prompts(base, turns))
    return marks


def _require_marks(options: Any, given: dict[str, Any], has_images: bool) -> None:
    """Embeddings don't say which tokens are visual, and a guess would be silently wrong."""
    if options.visual_experts and given["visual_mask"] is None:
        raise ValueError("with inputs_embeds, visual_experts needs visual_mask, bool [B, T]; all False for text")
    if options.frame_positions and given["frame_ids"] is None:
        raise ValueError("with inputs_embeds, frame_positions needs frame_ids, [B, T]; all -1 for text")
    if options.prompt_cls and has_images:
        raise ValueError("prompt_cls reads the prompt from input_ids, so it can't encode images for inputs_embeds")
