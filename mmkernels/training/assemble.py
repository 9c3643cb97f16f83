"""Builds the reference model and its processor from a tower and a language model."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers as hf

from mmkernels.hf.core.parts import model_type
from mmkernels.hf.core.structure import count_leading_tokens, layer_stack
from mmkernels.training.model import Reference, ReferenceConfig, ReferenceModel, new_projector
from mmkernels.training.processor import FLATTEN_CONTENT, IMAGE, PLAIN_TEMPLATE, ReferenceProcessor
from mmkernels.training.tokenizer import byte_tokenizer

_LOGIT_CHANGES = ("final_logit_softcapping", "logit_scale", "logits_scaling")  # LLaVA's head would leave them out


@dataclass(frozen=True)
class ModelSpec:
    """`tower`, `llm` and `prompt_encoder` are Hub names or folders, or transformers configs for random weights."""

    tower: Any = "facebook/dinov2-small"
    llm: Any = "HuggingFaceTB/SmolLM2-135M-Instruct"
    projector: str = "mlp"
    resampler_tokens: int = 64
    prompt_encoder: Any = None  # a CLIP text encoder; by default the LLM encodes the prompt
    tile: int | None = None  # the tower's own size; 336 for DINOv2, which takes any
    max_tiles: int = 12
    feature_layer: int = -2


def _sizes(width: int, mlp: int, layers: int, heads: int) -> dict[str, int]:
    return {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}


def offline_spec(name: str) -> ModelSpec:
    """Random weights: "tiny", or "paper", which is ViT-L/14-336 with a Qwen2-7B-shaped LLM."""
    if name == "tiny":
        tower = hf.CLIPVisionConfig(**_sizes(64, 128, 2, 4), image_size=32, patch_size=8)
        llm = hf.LlamaConfig(**_sizes(64, 128, 2, 4), num_key_value_heads=2, vocab_size=272, initializer_range=0.08)
        return ModelSpec(tower, llm, max_tiles=4, feature_layer=-1)
    if name == "paper":
        tower = hf.CLIPVisionConfig(**_sizes(1024, 4096, 24, 16), image_size=336, patch_size=14)
        return ModelSpec(tower, hf.Qwen2Config(**_sizes(3584, 18944, 28, 28), num_key_value_heads=4, vocab_size=152064))
    raise ValueError(f"the offline models are 'tiny' and 'paper', got {name!r}")


def _load(source: Any, auto: Any, part: str, dtype: torch.dtype) -> Any:
    config = hf.AutoConfig.from_pretrained(source) if isinstance(source, str) else source.from_dict(source.to_dict())
    config = getattr(config, part, config)  # one half of a CLIP
    if type(config) not in (hf.MODEL_MAPPING if auto is hf.AutoModel else hf.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise ValueError(f"the model type {model_type(config)!r} is not supported here: {auto.__name__} can't build it")
    return (
        auto.from_pretrained(source, config=config, dtype=dtype)
        if isinstance(source, str)
        else auto.from_config(config, dtype=dtype)
    )


def _check_parts(tower: hf.PreTrainedModel, llm: hf.PreTrainedModel, encoder: hf.PreTrainedModel | None) -> None:
    arguments = list(inspect.signature(tower.forward).parameters)
    has_grid = hasattr(tower.config, "image_size") and hasattr(tower.config, "patch_size") and layer_stack(tower)
    if not has_grid or hasattr(tower.config, "depths") or {"grid_thw", "image_sizes"} & set(arguments):
        raise ValueError(f"the tower {model_type(tower.config)!r} is not supported here: it must be a ViT for tiles")
    if any(getattr(llm.config, name, None) not in (None, 1) for name in _LOGIT_CHANGES):
        raise ValueError(f"the LLM {model_type(llm.config)!r} is not supported here: it scales or caps its logits")
    if encoder is not None and not isinstance(encoder, hf.CLIPTextModel):
        raise ValueError(f"the prompt encoder {model_type(encoder.config)!r} is not supported here: it must be CLIP's")


def _tokenizer(source: Any) -> Any:
    return hf.AutoTokenizer.from_pretrained(source) if isinstance(source, str) else byte_tokenizer()


def assemble(
    spec: ModelSpec | str | None = None, *, dtype: torch.dtype = torch.float32, **changes: Any
) -> tuple[Any, Any]:
    """An unpatched model with a new projector, and its processor. `spec` may name an offline model."""
    spec = replace(offline_spec(spec) if isinstance(spec, str) else spec or ModelSpec(), **changes)
    tower = _load(spec.tower, hf.AutoModel, "vision_config", dtype)
    llm = _load(spec.llm, hf.AutoModelForCausalLM, "text_config", dtype)
    encoder = spec.prompt_encoder and _load(spec.prompt_encoder, hf.AutoModel, "text_config", dtype)
    _check_parts(tower, llm, encoder)

    tokenizer = _tokenizer(spec.llm)
    tokenizer.add_tokens([IMAGE], special_tokens=True)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if len(tokenizer) > llm.config.vocab_size:
        llm.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
        for layer in (llm.get_input_embeddings(), llm.get_output_embeddings()):  # new rows must not win the softmax
            layer.weight.data[len(tokenizer) - 1 :] = layer.weight.data[: len(tokenizer) - 1].mean(0)

    any_size, size = model_type(tower.config).startswith("dinov2"), tower.config.image_size
    own_tile = 336 if any_size else size if isinstance(size, int) else size[0]
    if not any_size and spec.tile not in (None, own_tile):
        raise ValueError(f"this tower takes tiles of {own_tile} pixels, got tile={spec.tile}")
    config = ReferenceConfig(
        vision_config=tower.config,
        text_config=llm.config,
        image_token_index=tokenizer.convert_tokens_to_ids(IMAGE),
        vision_feature_layer=spec.feature_layer,
        vision_feature_select_strategy="default" if count_leading_tokens(tower) else "full",
        tie_word_embeddings=llm.config.tie_word_embeddings,
        tile=spec.tile or own_tile,
        projector=spec.projector,
        resampler_tokens=spec.resampler_tokens,
        prompt_encoder=encoder and encoder.config.to_diff_dict(),
    )
    with torch.device("meta"):
        model = ReferenceModel(config)
    base = model.model
    base.vision_tower, base.language_model, model.lm_head = tower, llm.base_model, llm.get_output_embeddings()
    base.multi_modal_projector = new_projector(config).to(dtype)
    if encoder:
        base.prompt_encoder = encoder
    model.generation_config.update(eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)

    statistics = hf.AutoImageProcessor.from_pretrained(spec.tower).to_dict() if isinstance(spec.tower, str) else {}
    processor = ReferenceProcessor(
        tokenizer,
        _tokenizer(spec.prompt_encoder),
        config.tile,
        spec.max_tiles,
        Reference(config).stock_tokens_per_view(),
        **{name: statistics[name] for name in ("image_mean", "image_std") if name in statistics},
        chat_template=FLATTEN_CONTENT + (tokenizer.chat_template or PLAIN_TEMPLATE),
    )
    return model.eval(), processor
