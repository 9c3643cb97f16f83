"""What happens to vLLM's config before a model is built. Every vLLM process imports this, so it loads little."""

from typing import TYPE_CHECKING

from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.config import VerifyAndUpdateConfig

if TYPE_CHECKING:
    from mmkernels.hf.options import Options

# Those whose layers in vLLM have a qkv_proj, an o_proj and plain causal attention.
_LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text")


def options_of(model_config: ModelConfig) -> "Options":
    from mmkernels.hf import checkpoint

    return checkpoint.read_options(getattr(model_config.hf_config, checkpoint.KEY))


class StartUp(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: ModelConfig) -> None:
        from mmkernels.hf import checkpoint

        config, options = model_config.hf_config, options_of(model_config)
        checkpoint.lift_guard(config, getattr(config, checkpoint.KEY))
        if options.frame_positions:
            # vLLM lets a model choose its positions only under M-RoPE, which this key turns on. The language model
            # reads its own config, so its rotary embedding stays 1D.
            config.mrope_section = [1, 1, 1]

    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        options = options_of(vllm_config.model_config)
        for setting, is_set, methods in _conflicts(vllm_config):
            if is_set and (used := [name for name in methods if name in options.methods]):
                raise ValueError(f"this checkpoint uses {' and '.join(used)}, which vLLM can't run with {setting}")


def _conflicts(config: VllmConfig) -> list[tuple[str, bool, tuple[str, ...]]]:
    """Each setting that would go round one of the methods: its name and why, whether it is on, and those methods."""
    model, parallel, media = config.model_config, config.parallel_config, config.model_config.multimodal_config
    in_layers, in_tower = ("visual_experts", "prompt_cls"), ("merge_window", "prompt_cls")
    language_model = type(model.hf_config.get_text_config()).model_type
    tower = type(model.hf_config.vision_config).model_type
    return [
        (
            f"a {language_model} language model; the plug-in knows {', '.join(_LANGUAGE_MODELS)}",
            language_model not in _LANGUAGE_MODELS,
            in_layers,
        ),
        ("a Pixtral tower, whose images have no fixed grid", tower == "pixtral", (*in_tower, "frame_positions")),
        (
            "pipeline parallelism, whose stages see neither the images nor all layers; use tensor parallelism",
            parallel.pipeline_parallel_size > 1,
            in_layers,
        ),
        ("micro-batches (--enable-dbo), which split a step's tokens", parallel.use_ubatching, ("visual_experts",)),
        ("--enable-lora; merge the adapter and save the model", config.lora_config is not None, in_layers + in_tower),
        (
            "--enable-prompt-embeds, as embeddings don't say which tokens are visual",
            model.enable_prompt_embeds,
            (*in_layers, "frame_positions"),
        ),
        ("--enable-mm-embeds, which skips the tower", media.enable_mm_embeds, in_tower),
        ("--mm-encoder-tp-mode data; use weights", media.mm_encoder_tp_mode == "data", in_tower),
        ("--mm-encoder-only, which has no language model to read the prompt", media.mm_encoder_only, ("prompt_cls",)),
        (
            "cudagraph_mm_encoder, which replays the stock tower",
            config.compilation_config.cudagraph_mm_encoder,
            in_tower,
        ),
        ("video pruning, which counts unmerged tokens", media.is_multimodal_pruning_enabled(), ("merge_window",)),
    ]
