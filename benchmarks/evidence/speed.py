"""What window 2 saves on the way to the first token, on a model that is mostly tower and on one that is not."""

import time
from typing import Any

import torch
import transformers as hf

import mmkernels
from benchmarks.evidence import tasks
from mmkernels.hf.core.state import family_in
from mmkernels.training.twins import twin

ROUNDS, TEXT_TOKENS = 5, 32


def _smolvlm() -> tuple[hf.PreTrainedModel, torch.Tensor]:
    return mmkernels.from_pretrained(tasks.MODEL, dtype=torch.float32)[0], torch.randn(1, 1, 3, 512, 512)


def _llava() -> tuple[hf.PreTrainedModel, torch.Tensor]:
    """Random weights: a ViT-B/16 at 384 pixels, and a language model with the layers of Qwen2-0.5B."""
    tower = hf.CLIPVisionConfig(image_size=384, patch_size=16)
    layers = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    language_model = hf.Qwen2Config(**layers, num_attention_heads=14, num_key_value_heads=2, vocab_size=32064)
    config = hf.LlavaConfig(vision_config=tower, text_config=language_model)
    return hf.AutoModelForImageTextToText.from_config(config).eval(), torch.randn(1, 3, 384, 384)


MODELS = {"smolvlm": _smolvlm, "llava": _llava}


@torch.no_grad()
def _first_token(model: hf.PreTrainedModel, pixels: torch.Tensor) -> dict[str, float]:
    """The CPU time of the prompt's pass and of the tower within it, and what the prompt takes in the KV cache."""
    family, marks = family_in(model), []
    tower, tokens, words = family.tower(model.base_model), family.tokens_per_view(), torch.arange(TEXT_TOKENS) + 100
    ids = torch.cat((words[:4], torch.full((tokens,), family.token_id("image")), words[4:]))[None]
    with (
        tower.register_forward_pre_hook(lambda *_: marks.append(time.process_time())),
        tower.register_forward_hook(lambda *_: marks.append(time.process_time())),
    ):
        start = time.process_time()
        output = model(input_ids=ids, pixel_values=pixels, use_cache=True, logits_to_keep=1)
        seconds = time.process_time() - start
    cache_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in output.past_key_values.layers)
    return {"tokens": tokens, "seconds": seconds, "tower_seconds": marks[1] - marks[0], "cache_bytes": cache_bytes}


def run(name: str) -> dict[str, Any]:
    """Both forms have the kernels, and they take turns. The first round warms up."""
    unmerged, pixels = MODELS[name]()
    mmkernels.patch(unmerged)
    merged = twin(unmerged)
    mmkernels.patch(merged, merge_window=2, visual_experts=True)
    forms = {"unmerged": unmerged, "merged": merged}
    rounds = [{form: _first_token(model, pixels) for form, model in forms.items()} for _ in range(1 + ROUNDS)]
    return {"rounds": rounds[1:]}
