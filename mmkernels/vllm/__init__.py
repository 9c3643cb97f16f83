"""The vLLM plug-in. vLLM calls `register` in each of its processes, and loads the rest only for our checkpoints."""

# The names are a checkpoint's `architectures`.
MODELS = {
    "MMKernelsLlavaForConditionalGeneration": "llava:Llava",
    "MMKernelsIdefics3ForConditionalGeneration": "idefics3:Idefics3",
    "MMKernelsSmolVLMForConditionalGeneration": "idefics3:SmolVLM",
    "MMKernelsQwen2_5_VLForConditionalGeneration": "qwen_vl:Qwen25VL",
    "MMKernelsQwen3VLForConditionalGeneration": "qwen_vl:Qwen3VL",
}


def register() -> None:
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    from mmkernels.vllm.config import StartUp

    for architecture, model in MODELS.items():
        ModelRegistry.register_model(architecture, f"{__name__}.{model}")
        MODELS_CONFIG_MAP[architecture] = StartUp
