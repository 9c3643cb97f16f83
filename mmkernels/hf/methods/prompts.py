"""PIP-MM's prompt vectors.

A turn is a run of `prompt_mask`. An image's vector is the language model's last hidden state over the text of its own
turn, with no images, no other turns and so no answers. Cached and uncached runs then agree, and so do packed ones.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmkernels.runtime.checks import check_values

IGNORED = -100


class Turns(NamedTuple):
    """The text of the turns that have an image, moved to the front of each row."""

    ids: Tensor  # [B, L]
    positions: Tensor  # [B, L], restarting in each turn
    last: Tensor  # [B, T]: for each original token, the flat index of its turn's last token in `ids`


class Prefix(NamedTuple):
    """Gives the tower the prompt token of each of its views."""

    adapter: Any
    states: Tensor  # [rows, width]
    rows: Tensor  # the row of `states` for each placeholder, in order
    layout: Any

    def __call__(self, views: int) -> Tensor:
        first_tokens = self.layout.view_starts(views, self.rows.device).clamp(max=self.rows.shape[0] - 1)
        vectors = self.states[self.rows[first_tokens].to(self.states.device)]
        weight = next(self.adapter.parameters())
        return self.adapter(vectors.to(vectors.device if weight.is_meta else weight.device, weight.dtype))


def real_tokens(ids: Tensor, attention_mask: Any) -> Tensor:
    if isinstance(attention_mask, Tensor) and attention_mask.dim() == 2:
        return attention_mask[:, attention_mask.shape[1] - ids.shape[1] :].to(ids.device) != 0
    return torch.ones_like(ids, dtype=torch.bool)


def fit_mask(mask: Tensor, like: Tensor, cached: int) -> Tensor:
    """A mask of another length than `like` covers the conversation from its start; later tokens are not prompt."""
    if mask.dim() != 2 or mask.shape[0] != like.shape[0]:
        raise ValueError(f"prompt_mask must have shape [{like.shape[0]}, tokens], got {list(mask.shape)}")
    length = like.shape[1]
    if mask.shape[1] != length:
        mask = torch.nn.functional.pad(mask, (0, cached + length))[:, cached : cached + length]
    return mask.to(like.device) != 0


def without_answers(prompt: Tensor | None, labels: Tensor | None, real: Tensor) -> Tensor:
    """Where the mask marks no answer in a row, the labels must."""
    prompt = real if prompt is None else prompt & real
    if labels is None:
        return prompt
    return prompt & ((labels.to(prompt.device) == IGNORED) | (real & ~prompt).any(1, keepdim=True))


def find_turns(ids: Tensor, prompt: Tensor, placeholders: Tensor, visual: Tensor, position_ids: Any) -> Turns:
    """`visual` marks the placeholders whose images are still to be encoded."""
    starts = prompt & ~torch.nn.functional.pad(prompt, (1, 0))[:, :-1]
    if position_ids is not None and position_ids.dim() == 2:
        starts = starts | (prompt & (position_ids == 0))
    turn = torch.where(prompt, starts.cumsum(1), 0)  # 0 is outside every turn

    def per_turn(values: Tensor, reduce: str, initial: int) -> Tensor:
        table = turn.new_full((turn.shape[0], turn.shape[1] + 1), initial)
        return table.scatter_reduce(1, turn, values.long(), reduce).gather(1, turn)

    text = prompt & ~placeholders & (per_turn(visual, "amax", 0) > 0)
    place = text.cumsum(1) - 1
    first, last = (
        per_turn(torch.where(text, place, ids.shape[1]), "amin", ids.shape[1]),
        per_turn(torch.where(text, place, -1), "amax", -1),
    )
    check_values(
        (~visual | (last >= 0)).all(),
        "prompt_cls can't tell where the prompt ends: an image has no prompt text around it. Set the prompt's labels "
        "to -100, or pass a prompt_mask that is True on the prompt and its images and False on answers",
    )
    # Dropping the padding needs the longest row on the host, which torch.compile can't have.
    length = ids.shape[1] if torch.compiler.is_compiling() else max(int(place[:, -1].max()) + 1, 1)
    order = (~text).to(torch.uint8).argsort(dim=1, stable=True)[:, :length]
    positions = torch.arange(length, device=ids.device) - torch.where(text, first, 0).gather(1, order).cummax(1).values
    rows = torch.arange(ids.shape[0], device=ids.device)[:, None] * length
    return Turns(torch.where(text, ids, 0).gather(1, order), positions, rows + last.clamp(min=0))


@torch.no_grad()
def encode_turns(language_model: Any, turns: Turns) -> Tensor:
    """The hidden state of every token of `turns.ids`, flat. Restarting positions keep the turns apart."""
    ids, positions = turns.ids, turns.positions
    if "flash" in language_model.config._attn_implementation:  # which unpacks only a batch of one
        ids, positions = ids.view(1, -1), positions.view(1, -1)
    return language_model(input_ids=ids, position_ids=positions, use_cache=False)[0].flatten(0, 1)
