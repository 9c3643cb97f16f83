"""Wrote the checkpoints beside it, as `PYTHONPATH=RELEASE python write.py`, with RELEASE a checkout of e916fda.

They stand for the files that users have, so they are never written again.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file

import mmkernels
from mmkernels.training.assemble import ModelSpec, assemble
from tests.support import models
from tests.support.models import ALL_METHODS, build


def reference():
    model, processor = assemble(ModelSpec(models.TOWERS["dinov2"](), models.text_config("qwen2"), tile=24, max_tiles=2))
    return models.randomize(model), processor


torch.manual_seed(0)
CASES = {
    "every_option": (build("llava"), ALL_METHODS | {"expert_output": True, "adapter_depth": 3, "labelled_loss": True}),
    "low_rank": (
        build("gemma3"),
        {"merge_window": (1, 2), "visual_experts": True, "expert_rank": 2, "expert_output": True},
    ),
    "siglip": (build("idefics3"), ALL_METHODS),
    "qwen_vl": (build("qwen3_vl"), {"merge_window": 2, "visual_experts": True}),
    "reference": (reference(), ALL_METHODS),
}

for name, ((model, processor), options) in CASES.items():
    folder = Path(__file__).parent / name
    mmkernels.patch(model, processor, **options)
    models.train_new_weights(model).bfloat16().save_pretrained(folder)
    processor.save_pretrained(folder)
    model, processor = mmkernels.from_pretrained(folder, dtype=torch.float32)
    inputs = models.sample_batch(processor, "left")
    with torch.no_grad():
        logits = model(**inputs).logits[:, -4:]
    save_file({key: value.contiguous() for key, value in {**inputs, "logits": logits}.items()}, folder / "expected.st")
