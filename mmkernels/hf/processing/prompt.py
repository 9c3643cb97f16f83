"""Which tokens are prompt, and so may shape an image's features. No answer ever is.

Trainers re-pad and concatenate `input_ids`, leave a `prompt_mask` as it was, and call the base model without labels.
So a mask counts only where it fits the tokens, and otherwise the turns are read from the tokens themselves.
"""

from collections.abc import Collection, Mapping, MutableMapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmkernels.hf.processing.answers import Chat

IGNORED = -100
_UNKNOWN_END = (
    "prompt_cls can't tell where the prompt ends, and won't risk showing an answer to an image. Write the text with "
    "the chat template of the processor that was passed to mmkernels.patch, ending in an answer or the generation "
    "prompt; or set the prompt's labels to -100; or pass a prompt_mask of the shape of input_ids that is True on the "
    "prompt and its images and False on answers"
)


class _Sequence(NamedTuple):
    """One conversation's tokens, without padding. The masks are bool arrays of the same length."""

    ids: list[int]
    placed: np.ndarray
    is_new: np.ndarray
    mask: np.ndarray | None  # the caller's, if it has the right shape and marks anything
    is_aligned: bool  # the mask begins where the tokens do
    unlabelled: np.ndarray | None
    prompt_ends: set[int]


def find_prompt(
    chat: Chat | None,
    input_ids: Tensor,
    placed: Tensor,
    *,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    prompt_mask: Tensor | None = None,
    labels: Tensor | None = None,
    past: int = 0,
    cached: int = 0,
    generating: bool = False,
) -> Tensor:
    """Bool [B, T]: True on the prompt of each sequence that has an image. Raises if that can't be known.

    Args:
        chat: The chat format of the model's processor, if it has one.
        input_ids: [B, T].
        placed: Bool [B, T], the placeholders whose images are to be encoded.
        attention_mask: As the model got it. Only a 2D mask marks padding.
        position_ids: As the model got them. A 0 begins a packed sequence.
        prompt_mask: The caller's, of any shape.
        labels: The caller's, if they were seen.
        past: Tokens in the cache before `input_ids`.
        cached: Leading tokens of `input_ids` that the cache already holds.
        generating: Whether the input is a prompt for `generate()`.
    """
    length = input_ids.shape[1]
    real, starts = torch.ones_like(placed), torch.zeros_like(placed)
    if isinstance(attention_mask, Tensor) and attention_mask.dim() == 2:
        real = attention_mask[:, attention_mask.shape[1] - length :].to(placed.device) != 0
    if position_ids is not None and position_ids.dim() == 2 and position_ids.shape[1] == length:
        starts = starts | (position_ids.to(placed.device) == 0)
    if prompt_mask is not None and prompt_mask.dim() != 2:
        raise ValueError(f"prompt_mask must have shape [batch, tokens], got {list(prompt_mask.shape)}")
    if labels is not None and labels.shape != input_ids.shape:
        labels = None
    find = _find_opaquely if torch.compiler.is_compiling() else _find
    key = -1 if chat is None else chat.key
    return find(input_ids, placed, real, starts, prompt_mask, labels, key, past, cached, generating)


def _find(
    input_ids: Tensor,
    placed: Tensor,
    real: Tensor,
    starts: Tensor,
    prompt_mask: Tensor | None,
    labels: Tensor | None,
    chat_key: int,
    past: int,
    cached: int,
    generating: bool,
) -> Tensor:
    chat, (batch, length) = Chat.by_key.get(chat_key), input_ids.shape
    ids, is_placed, is_real, is_start = (tensor.cpu().numpy() for tensor in (input_ids, placed, real, starts))
    unlabelled = None if labels is None else (labels == IGNORED).cpu().numpy()
    given = None if prompt_mask is None or len(prompt_mask) != batch else (prompt_mask != 0).cpu().numpy()
    fitted = given[:, -length:] if given is not None and given.shape[1] in (length, past + length) else None

    prompt = np.zeros((batch, length), dtype=bool)
    for row in range(batch):
        tokens = np.flatnonzero(is_real[row])
        bounds = sorted({0, *np.flatnonzero(is_start[row, tokens]).tolist(), len(tokens)})
        for at in (tokens[start:stop] for start, stop in pairwise(bounds)):
            if not is_placed[row, at].any():
                continue
            mask, is_aligned, prompt_ends = None, False, {len(at)} if generating else set()
            if fitted is not None and fitted[row, at].any():
                mask, is_aligned = fitted[row, at], fitted[row, at[0]] and fitted[row].argmax() >= tokens[0]
            if given is not None and len(marked := np.flatnonzero(given[row])):
                prompt_ends.add(int(marked[-1] - marked[0]) + 1)  # a mask that was left behind knows the length
            free = None if unlabelled is None else unlabelled[row, at]
            sequence = _Sequence(
                ids[row, at].tolist(), is_placed[row, at], at >= cached, mask, bool(is_aligned), free, prompt_ends
            )
            prompt[row, at] = _prompt_of(sequence, chat, continues=past > 0, generating=generating)
    return torch.from_numpy(prompt).to(input_ids.device)


# The reading is done on the host. As one op it adds no graph break.
_find_opaquely = torch.library.custom_op(
    "mmkernels_prompt::find", _find, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_find_opaquely.register_fake(lambda input_ids, *_: input_ids.new_empty(input_ids.shape, dtype=torch.bool))


def _prompt_of(sequence: _Sequence, chat: Chat | None, *, continues: bool, generating: bool) -> np.ndarray:
    ids, placed, is_new, mask, is_aligned, unlabelled, prompt_ends = sequence
    has_turns = chat is not None and bool(chat.markers.opening)
    if mask is not None and (is_aligned or not has_turns):
        return mask & unlabelled if unlabelled is not None and mask.all() else mask

    media = np.flatnonzero(placed).tolist()
    # Labels say where the prompt ends only if they spare it. Many collators hide just the placeholders.
    if unlabelled is not None and not (unlabelled[: media[0] + 1].all() and (unlabelled & ~placed).any()):
        unlabelled = None
    prompt = np.ones_like(placed) if unlabelled is None else unlabelled
    is_known = generating or unlabelled is not None
    if chat is not None and has_turns:
        prompt_ends = prompt_ends | set((np.flatnonzero(prompt[:-1] & ~prompt[1:]) + 1).tolist())
        reading = chat.read(ids, media=media, prompt_ends=prompt_ends, continues=continues)
        if mask is not None and mask[placed].all() and not (mask & reading.answers).any():
            return mask  # the caller left out a part of the prompt
        prompt, is_known = prompt & ~reading.answers, is_known or media[-1] < reading.open_from
        if reading.answers.any():
            is_new = np.ones_like(placed)
    if not is_known or not prompt[placed].all():
        raise ValueError(_UNKNOWN_END)
    return prompt & is_new


def add_prompt_mask(
    chat: Chat,
    inputs: MutableMapping[str, Any],
    placeholder_ids: Collection[int],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> None:
    """Give a processor's output its `prompt_mask`. A row is all False if its text doesn't show where the prompt ends.

    Args:
        chat: The processor's chat format.
        inputs: What the processor returned.
        placeholder_ids: The tokens that stand for images and videos.
        args: The positional arguments that the processor was called with.
        kwargs: Its keyword arguments.
    """
    if "input_ids" not in inputs:
        return
    given, attention_mask = inputs["input_ids"], inputs.get("attention_mask")
    rows = given if isinstance(given, list) else given.tolist()
    is_single = bool(rows) and isinstance(rows[0], int)
    if is_single:
        rows, attention_mask = [rows], None if attention_mask is None else [attention_mask]
    texts = kwargs.get("text", args[1] if len(args) > 1 else None)
    texts = [texts] if isinstance(texts, str) else texts
    masks = []
    for index, row in enumerate(rows):
        real = np.ones(len(row), dtype=bool) if attention_mask is None else np.asarray(attention_mask[index]) != 0
        text = texts[index] if texts is not None and len(texts) == len(rows) else None
        mask = np.zeros(len(row), dtype=bool)
        mask[real] = _prompt_of_text(chat, np.array(row, dtype=int)[real], text, placeholder_ids)
        masks.append(mask.tolist())
    result = masks[0] if is_single else masks
    inputs["prompt_mask"] = (
        result if isinstance(given, list) else torch.tensor(result) if torch.is_tensor(given) else np.array(result)
    )


def _prompt_of_text(chat: Chat, ids: np.ndarray, text: Any, placeholder_ids: Collection[int]) -> np.ndarray:
    structure = chat.structure(text) if isinstance(text, str) else None
    media = np.flatnonzero(np.isin(ids, list(placeholder_ids))).tolist()
    reading = chat.read(ids.tolist(), structure, media=media, prompt_ends={len(ids)})
    if media and reading.is_ambiguous:
        raise ValueError(
            f"the text repeats {chat.markers.opening!r} or {chat.markers.closing!r} out of turn, so its answers can't "
            "be told from its questions; pass it as this processor's apply_chat_template has just returned it"
        )
    if media and structure is None and media[-1] >= reading.open_from:
        return np.zeros(len(ids), dtype=bool)
    return ~reading.answers
