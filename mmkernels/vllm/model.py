"""What the plug-in's models share. Each is vLLM's own model, with one of these classes before it among its bases."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.llama import LlamaModel
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.processing import BaseProcessingInfo

from mmkernels.hf.core.overrides import override
from mmkernels.hf.families import family_for
from mmkernels.hf.families.base import Family
from mmkernels.nn import PromptAdapter
from mmkernels.vllm import experts, prompts
from mmkernels.vllm.config import options_of

if TYPE_CHECKING:
    from vllm.model_executor.models.interfaces import SupportsMultiModal as _VllmModel
else:
    _VllmModel = nn.Module  # vLLM's class comes next among a subclass's bases

_ADAPTER_WEIGHT = re.compile(r"prompt_adapter\.(\d+\.(?:weight|bias))$")


def family_of(model_config: ModelConfig) -> Family:
    return family_for(model_config.hf_config, options_of(model_config))


class WithFamily(BaseProcessingInfo):
    @cached_property
    def family(self) -> Family:
        return family_of(self.ctx.model_config)


class WithMethods(_VllmModel):
    """Adds the experts and the prompt adapter. Subclasses say where the parts are, and change the tower."""

    decoder_path: str

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.family, self.routing = family_of(vllm_config.model_config), None
        self.step_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        config, options = self.family.config, self.family.options
        if options.visual_experts and not vllm_config.model_config.multimodal_config.mm_encoder_only:
            largest_graph = vllm_config.compilation_config.max_cudagraph_capture_size or 0
            self.routing = experts.Routing(max(self.step_tokens, largest_graph))
            for layer in self.decoder.layers:
                experts.add_experts(layer.self_attn, options, self.routing)
        if options.prompt_cls:
            widths = config.get_text_config().hidden_size, config.vision_config.hidden_size
            self.prompt_adapter = PromptAdapter(*widths, options.adapter_depth)
        media = vllm_config.model_config.multimodal_config
        if any(media.get_limit_per_prompt(modality) for modality in self.family.inputs):  # else there is no tower
            self.change_tower()

    @property
    def decoder(self) -> LlamaModel:
        return self.get_submodule(self.decoder_path)

    def change_tower(self) -> None:
        raise NotImplementedError

    def prompt_tokens(self, texts: Iterable[Tensor]) -> Tensor:
        """One token of the tower's width for each text."""
        routing = self.routing or experts.Routing(0)
        routing.all_text = True
        try:
            return self.prompt_adapter(prompts.encode_prompts(self.decoder, list(texts), self.step_tokens))
        finally:
            routing.all_text = False

    def embed_input_ids(
        self, input_ids: Tensor, multimodal_embeddings: Any = None, *, is_multimodal: Tensor | None = None
    ) -> Tensor:
        """vLLM calls this in every step, with a mask of the very tokens that the step runs."""
        if self.routing is not None:
            self.routing.mark(is_multimodal)
        return super().embed_input_ids(input_ids, multimodal_embeddings, is_multimodal=is_multimodal)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: object,
    ) -> Any:
        if self.routing is not None:
            self.routing.prepare(positions.shape[-1])
        if self.family.options.frame_positions:
            positions = positions[0]
        return super().forward(input_ids, positions, intermediate_tensors, inputs_embeds, **kwargs)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        found = set()

        def stock_weights() -> Iterator[tuple[str, Tensor]]:
            for name, weight in weights:
                if match := experts.WEIGHT.search(name):
                    if self.routing is not None:
                        experts.load_weight(self.decoder, match, weight)
                        found.add(name)
                elif match := _ADAPTER_WEIGHT.search(name):
                    self.prompt_adapter.get_parameter(match[1]).data.copy_(weight)
                    found.add(name)
                else:
                    yield name, weight

        loaded = super().load_weights(stock_weights())
        ours = {name for name, _ in self.named_parameters() if "_expert." in name or _ADAPTER_WEIGHT.search(name)}
        wanted = sum(3 if ".qkv_expert." in name else 1 for name in ours)
        if len(found) != wanted:
            raise ValueError(f"the checkpoint's options need {wanted} new weights, but it holds {len(found)}")
        return loaded | ours


class WithFixedViews(WithMethods):
    """For a tower that gives every view the same grid of tokens."""

    supports_mrope = True  # used only with frame_positions
    tower_path: str
    projector_path: str

    def change_tower(self) -> None:
        tower, options = self.get_submodule(self.tower_path), self.family.options
        if options.merge_window != (1, 1):
            override(self.get_submodule(self.projector_path), "forward", _pool, self.family)
        if options.prompt_cls:
            self.view_prompts: list[Tensor] = []  # holds the tower's prompt tokens while it runs
            override(tower.embeddings, "forward", _embed_with_prompt, self.view_prompts)
        if options.prompt_cls and not hasattr(tower.embeddings, "class_embedding"):
            override(tower.encoder, "forward", _drop_prompt)

    def embed_multimodal(self, **kwargs: Any) -> Any:
        if (texts := kwargs.pop(prompts.PROMPT_IDS, None)) is not None:
            tokens = self.prompt_tokens(texts)
            views = kwargs["num_patches"].tolist() if "num_patches" in kwargs else [1] * len(tokens)
            self.view_prompts[:] = [token.expand(count, -1) for token, count in zip(tokens, views, strict=True)]
        return super().embed_multimodal(**kwargs)

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[MultiModalFeatureSpec]
    ) -> tuple[Tensor, int]:
        """The prompt's positions, on each of M-RoPE's axes, and what later tokens add to their index."""
        placed = prompts.placeholder_mask(len(input_tokens), [feature.mm_position for feature in mm_features])
        repeats = placed & ~self.family.layout("image", {}).starts_frame(placed.cumsum(0) - 1)
        return (torch.arange(len(placed)) - repeats.cumsum(0)).expand(3, -1), -int(repeats.sum())


def _pool(projector: nn.Module, stock: Callable[[Tensor], Tensor], family: Family, x: Tensor) -> Tensor:
    prefix = family.kept_prefix()
    return stock(torch.cat((x[:, :prefix], family.merger(x, family.grid(), prefix=prefix)), dim=1))


def _embed_with_prompt(
    embeddings: nn.Module, stock: Callable[..., Tensor], view_prompts: list[Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    """The prompt token takes the place of a CLS and gets its position, or else goes first without one."""
    tokens, prompt = stock(*args, **kwargs), torch.cat(view_prompts)[:, None]
    view_prompts.clear()
    if hasattr(embeddings, "class_embedding"):
        tokens, prompt = tokens[:, 1:], prompt + embeddings.get_parameter("position_embedding.weight")[0]
    return torch.cat((prompt, tokens), dim=1)


def _drop_prompt(encoder: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor | list[Tensor]:
    states = stock(*args, **kwargs)
    return states[:, 1:].contiguous() if isinstance(states, Tensor) else [state[:, 1:] for state in states]
