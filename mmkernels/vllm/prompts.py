"""`prompt_cls` in vLLM: each image travels with the text of its turn, which is also part of its cache key."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from vllm.inputs import MultiModalInput
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.llama import LlamaModel
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, PlaceholderRange
from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs, TimingContext

from mmkernels.hf.processing.answers import Chat
from mmkernels.hf.processing.prompt import find_prompt
from mmkernels.hf.processing.turns import find_turns

PROMPT_IDS = "prompt_ids"


def placeholder_mask(length: int, places: Sequence[PlaceholderRange]) -> Tensor:
    mask = torch.zeros(length, dtype=torch.bool)
    for place in places:
        mask[place.offset : place.offset + place.length] = True if place.is_embed is None else place.is_embed
    return mask


class WithPrompts(BaseMultiModalProcessor):
    """Goes before one of vLLM's processors among a class's bases."""

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.info.get_hf_processor())

    def get_dummy_inputs(self, *args: Any, **kwargs: Any) -> ProcessorInputs:
        """vLLM profiles with bare placeholders, and an image needs some text."""
        inputs = super().get_dummy_inputs(*args, **kwargs)
        return replace(inputs, prompt=[*inputs.prompt, *self.info.get_tokenizer().encode(".")])

    def apply(self, inputs: ProcessorInputs, timing_ctx: TimingContext) -> MultiModalInput:
        if not self.info.family.options.prompt_cls:
            return super().apply(inputs, timing_ctx)
        # The processor's cache would look an image up before its turn is known, and then not send it.
        output = super().apply(replace(inputs, cache=None), timing_ctx)
        items = [
            (name, i, place) for name, places in output["mm_placeholders"].items() for i, place in enumerate(places)
        ]
        if not items:
            return output
        ids = torch.tensor([output["prompt_token_ids"]])
        placed = placeholder_mask(ids.shape[1], [place for *_, place in items])[None]
        prompt = find_prompt(self.chat, ids, placed, generating=True)
        turns = find_turns(ids, prompt, placed, placed, None, pack=False)
        for modality, index, place in items:
            row, end = divmod(int(turns.last[0, place.extract_embeds_range()[0][0]]), turns.ids.shape[1])
            text = turns.ids[row, : end + 1].clone()
            field = MultiModalBatchedField(keep_on_cpu=True)
            output["mm_kwargs"][modality][index][PROMPT_IDS] = MultiModalFieldElem(text, field)
            hashes = output["mm_hashes"][modality]
            hashes[index] = sha256(repr((hashes[index], text.tolist())).encode()).hexdigest()
        return output


class _PromptAttention(nn.Module):
    """Stands in for a layer's paged attention, which works only on tokens that the scheduler has placed."""

    def __init__(self, paged: Attention, lengths: list[int]) -> None:
        super().__init__()
        self.head_size, self.window, self.lengths = paged.head_size, paged.sliding_window, lengths

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs = []
        for parts in zip(*(x.split(self.lengths) for x in (q, k, v)), strict=True):
            length, mask = len(parts[0]), None
            if self.window is not None and length > self.window:
                mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - self.window)
            query, key, value = (x.reshape(1, length, -1, self.head_size).transpose(1, 2) for x in parts)
            out = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
            outputs.append(out.transpose(1, 2).reshape(length, -1))
        return torch.cat(outputs)


def encode_prompts(decoder: LlamaModel, texts: Sequence[Tensor], step_tokens: int) -> Tensor:
    """The last hidden state over each text, by vLLM's own sharded layers. Nothing enters the KV cache.

    Texts share a pass only up to the size of a step, which is what vLLM has kept memory for.
    """
    passes: list[list[Tensor]] = []
    room = 0
    for text in texts:
        if len(text) > room:
            passes.append([])
            room = step_tokens
        passes[-1].append(text)
        room -= len(text)
    return torch.cat([_last_states(decoder, together) for together in passes])


def _last_states(decoder: LlamaModel, texts: list[Tensor]) -> Tensor:
    device, lengths = decoder.norm.weight.device, [len(text) for text in texts]
    ids = torch.cat(texts).to(device, non_blocking=True)
    positions = torch.cat([torch.arange(length) for length in lengths]).to(device, non_blocking=True)
    hidden, residual = decoder.embed_input_ids(ids), None
    for layer in decoder.layers:
        paged = layer.self_attn.attn
        layer.self_attn.attn = _PromptAttention(paged, lengths)
        try:
            hidden, residual = layer(positions, hidden, residual)
        finally:
            layer.self_attn.attn = paged
    hidden, _ = decoder.norm(hidden, residual)
    return torch.stack([states[-1] for states in hidden.split(lengths)])
