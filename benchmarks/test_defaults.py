"""A default `patch` against stock on a GPU, from inputs where the host is the limit to those that fill the card."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import transformers as hf

from benchmarks import models
from benchmarks.cases import ON_GPU, name_of
from benchmarks.machine import DEVICE
from benchmarks.timing import OURS, race, tolerance_for
from mmkernels.cli import made_up

pytestmark = pytest.mark.skipif(not ON_GPU, reason="these sizes are for a GPU")

MODELS: dict[str, Callable[[torch.dtype], Any]] = {
    "CLIP-L/336": lambda dtype: models.clip_large(dtype, 336),
    "SigLIP-400M": models.siglip,
    "DINOv2-small": lambda dtype: hf.AutoModel.from_config(models.dinov2_small(), dtype=dtype).to(DEVICE).eval(),
    "Qwen2.5-VL's tower": models.qwen_tower,
    "SmolVLM-256M": models.smolvlm,
    "Qwen2-1.5B": models.small_qwen,
}
INFERENCE, TRAINING, ANSWER = "inference", "training", "16 tokens"
CASES = [(name, batch, work) for name in MODELS for batch in (1, 16) for work in (INFERENCE, TRAINING)]
CASES += [(name, batch, ANSWER) for name in ("SmolVLM-256M", "Qwen2-1.5B") for batch in (1, 16)]


def _work(model: Any, inputs: dict[str, torch.Tensor], work: str) -> Callable[[], torch.Tensor]:
    def train() -> torch.Tensor:
        output = model(**inputs)[0]
        output.backward(output.detach())
        model.zero_grad()
        return output.detach()

    if work == ANSWER:
        return lambda: model.generate(**inputs, min_new_tokens=16, max_new_tokens=16, do_sample=False)
    return train if work == TRAINING else torch.no_grad()(lambda: model(**inputs)[0])


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_default_patch(benchmark: Any, case: tuple, dtype: torch.dtype) -> None:
    """A sample is one image, 256 words, or both. Random weights give near ties, so answers are not compared."""
    name, batch, work = case
    stock = MODELS[name](dtype).train(work == TRAINING)
    inputs = made_up.inputs(stock, batch, int(made_up.takes_images(stock)), 256)
    providers = {OURS: _work(models.patched(stock), inputs, work), "stock": _work(stock, inputs, work)}
    race(benchmark, providers, None if work == ANSWER else 3 * tolerance_for(dtype))
