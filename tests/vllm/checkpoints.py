"""Small trained checkpoints, with heads of a size that vLLM's CPU attention takes."""

import torch
import transformers as hf

import mmkernels
from tests.support import models


def save(folder, family, parts=(), text=None, **options):
    """Returns the model and the processor as they load from `folder`."""
    config, processor = models.BUILDERS[family](*parts)
    config.text_config.update({"head_dim": 32, "hidden_size": 128, "max_position_embeddings": 512} | (text or {}))
    config.vision_config.update({"hidden_size": 64})
    if family.startswith("qwen"):
        config.vision_config.out_hidden_size = 128
        config.text_config.rope_parameters |= {"mrope_section": [6, 5, 5], "mrope_interleaved": family == "qwen3_vl"}
    torch.manual_seed(1)
    model = models.randomize(hf.AutoModelForImageTextToText.from_config(config))
    mmkernels.patch(model, processor, **options)
    for part in (models.train_new_weights(model), processor):
        part.save_pretrained(folder)
    return mmkernels.from_pretrained(folder)
