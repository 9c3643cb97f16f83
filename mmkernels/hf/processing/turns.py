"""The text from which each image's prompt vector is made.

A turn is a run of prompt tokens. An image's vector comes from the text of its own turn, with no images, no other turns
and so no answers. Cached and uncached runs then agree, and so do packed ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mmkernels.runtime.checks import check_values


class Turns(NamedTuple):
    """The text of the turns that have an image, moved to the front of each row."""

    ids: Tensor  # [rows, L]
    positions: Tensor  # [rows, L], restarting in each turn
    last: Tensor  # [B, T]: for each original token, the flat index of its turn's last token in `ids`


def find_turns(
    ids: Tensor, prompt: Tensor, placeholders: Tensor, placed: Tensor, position_ids: Tensor | None, *, pack: bool
) -> Turns:
    """All arguments are [B, T].

    Args:
        ids: The tokens.
        prompt: True on the prompt.
        placeholders: True on the placeholders of every image and video.
        placed: True on those whose images are still to be encoded.
        position_ids: The caller's. A 0 begins a packed sequence.
        pack: Leave the turns of a row in that row, which keeps shapes static. Otherwise each turn gets its own.
    """
    starts = prompt & ~pad(prompt, (1, 0))[:, :-1]
    if position_ids is not None and position_ids.dim() == 2:
        starts = starts | (prompt & (position_ids == 0))
    turn = torch.where(prompt, starts.cumsum(1), 0)  # 0 is outside every turn
    text = prompt & ~placeholders & (_per_turn(turn, placed, "amax", 0) > 0)
    check_values(
        (~placed | (_per_turn(turn, text, "amax", 0) > 0)).all(),
        "prompt_cls can't tell where the prompt ends: an image has no prompt text around it. Set the prompt's labels "
        "to -100, or pass a prompt_mask that is True on the prompt and its images and False on answers",
    )
    return _packed(ids, turn, text) if pack else _one_to_a_row(ids, turn, text)


def _per_turn(turn: Tensor, values: Tensor, reduce: str, initial: int) -> Tensor:
    """For each token, `values` reduced over its turn."""
    table = turn.new_full((turn.shape[0], turn.shape[1] + 1), initial)
    return table.scatter_reduce(1, turn, values.long(), reduce).gather(1, turn)


def _packed(ids: Tensor, turn: Tensor, text: Tensor) -> Turns:
    (batch, length), place = ids.shape, text.cumsum(1) - 1
    first = _per_turn(turn, torch.where(text, place, length), "amin", length)
    last = _per_turn(turn, torch.where(text, place, 0), "amax", 0)
    order = (~text).to(torch.uint8).argsort(dim=1, stable=True)
    positions = torch.arange(length, device=ids.device) - torch.where(text, first, 0).gather(1, order).cummax(1).values
    rows = torch.arange(batch, device=ids.device)[:, None] * length
    return Turns(torch.where(text, ids, 0).gather(1, order), positions, rows + last)


def _one_to_a_row(ids: Tensor, turn: Tensor, text: Tensor) -> Turns:
    turn = turn + torch.arange(ids.shape[0], device=ids.device)[:, None] * (ids.shape[1] + 1)  # unique in the batch
    numbers, lengths = turn[text].unique_consecutive(return_counts=True)
    if not len(numbers):
        return Turns(ids.new_zeros(1, 1), ids.new_zeros(1, 1), torch.zeros_like(ids))
    positions = torch.arange(int(lengths.max()), device=ids.device).expand(len(lengths), -1)
    rows = ids.new_zeros(positions.shape).masked_scatter(positions < lengths[:, None], ids[text])
    row = torch.searchsorted(numbers, turn).clamp(max=len(numbers) - 1)
    return Turns(rows, positions, row * rows.shape[1] + lengths[row] - 1)
