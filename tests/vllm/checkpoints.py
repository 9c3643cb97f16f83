"""Small trained checkpoints, with heads of a size that vLLM's CPU attention takes."""

import torch
import transformers as hf

import mmkernels
from tests.support import models

# vLLM has Qwen's names for these tokens built in.
QWEN_TOKENS = {
    "<image>": "<|image_pad|>",
    "<video>": "<|video_pad|>",
    "<v>": "<|vision_start|>",
    "</v>": "<|vision_end|>",
}


def save(folder, family, parts=(), text=None, **options):
    """Returns the model and the processor as they load from `folder`."""
    config, processor = models.BUILDERS[family](*parts)
    config.text_config.update({"head_dim": 32, "hidden_size": 128, "max_position_embeddings": 512} | (text or {}))
    config.vision_config.update({"hidden_size": 64})
    if family.startswith("qwen"):
        # After a video with more time steps than columns, older transformers releases choose other positions than vLLM.
        config.vision_config.update({"out_hidden_size": 128, "tokens_per_second": 1})
        config.text_config.rope_parameters |= {"mrope_section": [6, 5, 5], "mrope_interleaved": family == "qwen3_vl"}
        for name in ("image_mean", "image_std"):  # as published; vLLM normalises frames as it does images
            setattr(processor.video_processor, name, getattr(processor.image_processor, name))
    torch.manual_seed(1)
    model = models.randomize(hf.AutoModelForImageTextToText.from_config(config))
    mmkernels.patch(model, processor, **options)
    for part in (models.train_new_weights(model), processor):
        part.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja") if family.startswith("qwen") else ():
        for short, published in QWEN_TOKENS.items():
            (folder / name).write_text((folder / name).read_text().replace(short, published))
    return mmkernels.from_pretrained(folder)
