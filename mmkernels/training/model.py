"""The reference model: transformers' LLaVA with a choice of tower, projector and prompt encoder."""

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    CLIPTextConfig,
    CLIPTextModel,
    LlavaConfig,
    LlavaForConditionalGeneration,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from mmkernels.hf import register_family
from mmkernels.hf.families.llava import Llava
from mmkernels.hf.processing.turns import Turns
from mmkernels.training.processor import ReferenceProcessor
from mmkernels.training.projectors import make_projector


class ReferenceConfig(LlavaConfig):
    model_type = "mmkernels_reference"

    tile: int = 336
    projector: str = "mlp"
    resampler_tokens: int = 64
    prompt_encoder: dict | None = None  # a CLIP text config, if the prompt vector comes from CLIP and not from the LLM


class ReferenceModel(LlavaForConditionalGeneration):
    config: ReferenceConfig
    config_class = ReferenceConfig

    def __init__(self, config: ReferenceConfig) -> None:
        super().__init__(config)
        self.model.multi_modal_projector = new_projector(config)
        if config.prompt_encoder is not None:
            self.model.prompt_encoder = CLIPTextModel(CLIPTextConfig(**config.prompt_encoder))
        self.loss_type = "ForCausalLM"  # transformers would guess it from the class name
        self.post_init()


def new_projector(config: ReferenceConfig) -> nn.Module:
    tower, width = config.vision_config, config.text_config.hidden_size
    return make_projector(
        config.projector, tower.hidden_size, tower.num_attention_heads, width, config.resampler_tokens
    )


@register_family
class Reference(Llava):
    name = "Reference model"
    model_types = (ReferenceConfig.model_type,)
    tokenizers: tuple[PreTrainedTokenizerBase, PreTrainedTokenizerBase] | None = None

    def image_size(self) -> tuple[int, int]:
        return self.config.tile, self.config.tile

    def stock_tokens_per_view(self) -> int:
        return self._resampled() or super().stock_tokens_per_view()

    def tokens_per_view(self) -> int:
        return self._resampled() or super().tokens_per_view()

    def _resampled(self) -> int:
        return self.config.resampler_tokens if self.config.projector == "resampler" else 0

    def read_processor(self, processor: ReferenceProcessor) -> None:
        if self.config.prompt_encoder is not None:
            self.tokenizers = processor.tokenizer, processor.prompt_tokenizer

    def prompt_width(self, base: PreTrainedModel) -> int:
        return (
            super().prompt_width(base) if self.config.prompt_encoder is None else base.prompt_encoder.config.hidden_size
        )

    @torch.no_grad()
    def encode_prompts(self, base: PreTrainedModel, turns: Turns) -> Tensor:
        if self.config.prompt_encoder is None:
            return super().encode_prompts(base, turns)
        if self.tokenizers is None:
            raise ValueError("the CLIP prompt encoder needs its tokenizer; pass the processor to mmkernels.patch")
        (llm, clip), encoder, ends = self.tokenizers, base.prompt_encoder, turns.last.unique()
        ids, positions = turns.ids.flatten().tolist(), turns.positions.flatten().tolist()
        texts = [llm.decode(ids[end - positions[end] : end + 1], skip_special_tokens=True) for end in ends.tolist()]
        limit = encoder.config.max_position_embeddings
        # A long prompt loses its start, which is boilerplate; the question is at the end.
        rows = [row if len(row) <= limit else row[:1] + row[1 - limit :] for row in clip(texts)["input_ids"]]
        inputs = clip.pad({"input_ids": rows}, padding_side="right", return_tensors="pt").to(ends.device)
        hidden = encoder(**inputs).last_hidden_state
        states = hidden.new_zeros(len(ids), hidden.shape[2])
        states[ends] = hidden[range(len(rows)), [len(row) - 1 for row in rows]]
        return states


AutoConfig.register(ReferenceConfig.model_type, ReferenceConfig)
AutoModelForImageTextToText.register(ReferenceConfig, ReferenceModel)
AutoProcessor.register(ReferenceConfig, ReferenceProcessor)
