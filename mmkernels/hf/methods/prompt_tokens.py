"""In a tower without a CLS, carries each view's prompt through the layers as one more token, before its first patch.

The token has that patch's rotary position, and its row and column of any mask. In a layer with windows it is in that
patch's window. It is taken out again before anything but a layer reads the sequence.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmkernels.hf.core.overrides import override, override_by_keyword
from mmkernels.hf.core.state import current
from mmkernels.hf.core.structure import copies, first_argument, layer_stack
from mmkernels.hf.families.base import Inputs

ARGUMENT = "prompt_tokens"  # the keyword by which layers get them, so that a checkpointed layer has them again
NEEDS_PROMPT = (
    "with prompt_cls the tower needs the prompt, so images can't be encoded alone; "
    "pass pixel_values with input_ids to the model or to generate()"
)


class Slots(NamedTuple):
    """Where the prompt tokens go in a packed sequence of views."""

    starts: Tensor  # [views]: each view's first patch, counted without prompt tokens
    prompts: Tensor  # [views]: the index of each prompt token in the longer sequence
    patches: Tensor  # [patches]: the index of each patch there
    sources: Tensor  # [patches + views]: the patch at each index there, or for a prompt token the one after it

    @classmethod
    def before(cls, lengths: list[int], device: torch.device) -> "Slots":
        starts = torch.tensor([0, *accumulate(lengths[:-1])], device=device)
        prompts = starts + torch.arange(len(lengths), device=device)
        patches, both = (
            torch.arange(sum(lengths), device=device),
            torch.arange(sum(lengths) + len(lengths), device=device),
        )
        earlier_prompts = torch.searchsorted(starts, patches, right=True)
        return cls(starts, prompts, patches + earlier_prompts, both - torch.searchsorted(prompts, both))


class PromptTokens(NamedTuple):
    prefix: Tensor  # [views, width]
    slots: Slots | None  # None if each view is a row of its own
    first: nn.Module | None = None  # the layers that put them in and take them out, if no encoder does
    last: nn.Module | None = None

    def widen(self, x: Tensor, dim: int) -> Tensor:
        """Repeat each view's first patch."""
        if self.slots is None:
            return torch.cat((x.narrow(dim, 0, 1), x), dim)
        return x.index_select(dim, self.slots.sources.to(x.device))

    def insert(self, x: Tensor) -> Tensor:
        prefix = self.prefix.to(x)
        if self.slots is None:
            return torch.cat((prefix[:, None], x), dim=1)
        return self.widen(x, -2).index_copy(-2, self.slots.prompts.to(x.device), prefix.expand(*x.shape[:-2], -1, -1))

    def strip(self, x: Tensor) -> Tensor:
        return x[:, 1:] if self.slots is None else x.index_select(-2, self.slots.patches.to(x.device))

    def strip_if_present(self, x: Tensor | None, output: Tensor | None = None) -> Tensor | None:
        """`output` is the tower's, which has no prompt tokens."""
        if x is None or (self.slots is not None and x.shape[-2] != self.slots.sources.shape[0]):
            return x
        return x if self.slots is None and output is not None and x.shape == output.shape else self.strip(x)

    def adapt(self, name: str, value: Any) -> Any:
        """One of a layer's other arguments, for the longer sequence."""
        if value is None:
            return None
        if name == "attention_mask":
            return self._widen_mask(value)
        if name == "position_embeddings":
            return self.widen(value, -2) if isinstance(value, Tensor) else tuple(self.widen(x, -2) for x in value)
        if name in ("position_ids", "pixel_position_ids"):  # a row and a column for each patch
            return self.widen(value, -2)
        if self.slots is not None and name in ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k"):
            return value + torch.searchsorted(self.slots.starts.to(value), value, out_int32=True)
        return value + 1 if name in ("max_seqlen", "max_length_q", "max_length_k") else value

    def _widen_mask(self, mask: object) -> Tensor:
        if not isinstance(mask, Tensor):
            raise ValueError("with prompt_cls this tower's mask must be a tensor; use sdpa, eager or flash attention")
        if mask.dim() == 2:
            return self.widen(mask, 1)
        if mask.shape[-2] == 1 or mask.stride(-2) == 0:  # it hides only keys
            return self.widen(mask[..., :1, :], -1)
        return self.widen(self.widen(mask, -1), -2)


def install(tower: nn.Module, projectors: list[nn.Module]) -> str | None:
    """`projectors` are those inside the tower. Returns the attribute with the layers if the tower loops over them."""
    steps = (layer_stack(tower) or "").split(".")
    encoder_path, _, stack = ".".join(step for step in steps if step != "original_module").rpartition(".")
    if encoder_path:
        for encoder in copies(tower, encoder_path):
            override_by_keyword(encoder, "forward", _run_encoder, first_argument(encoder))
        return None
    for layer in getattr(tower, stack):
        override_by_keyword(layer, "forward", _run_layer, first_argument(layer))
    for projector in projectors:
        override(projector, "forward", _project_patches)
    return stack


def _required(tokens: PromptTokens | None) -> PromptTokens:
    if tokens is None:
        raise ValueError(NEEDS_PROMPT)
    return tokens


def _adapted(tokens: PromptTokens, inputs: Inputs, first: str) -> dict[str, Any]:
    return {name: tokens.adapt(name, inputs[name]) for name in inputs if name not in (first, ARGUMENT)}


def _stripped(tokens: PromptTokens, output: Any) -> Any:
    if isinstance(output, Mapping):
        return type(output)(**{**output, "last_hidden_state": tokens.strip(output["last_hidden_state"])})
    return (tokens.strip(output[0]), *output[1:]) if isinstance(output, tuple) else tokens.strip(output)


def _run_encoder(encoder: nn.Module, stock: Callable[..., Any], first: str, inputs: Inputs) -> Any:
    tokens = _required(current.call.tokens)
    return _stripped(tokens, stock(tokens.insert(inputs[first]), **_adapted(tokens, inputs, first)))


def _run_layer(layer: nn.Module, stock: Callable[..., Any], first: str, inputs: Inputs) -> Any:
    tokens = _required(inputs.get(ARGUMENT, current.call.tokens))
    x = tokens.insert(inputs[first]) if layer is tokens.first else inputs[first]
    output = stock(x, **_adapted(tokens, inputs, first))
    return _stripped(tokens, output) if layer is tokens.last else output


def _project_patches(projector: nn.Module, stock: Callable[..., Tensor], x: Tensor) -> Tensor:
    """A projector may read an inner layer."""
    tokens = current.call.tokens
    return stock(x if tokens is None or tokens.slots is None else tokens.strip_if_present(x))
