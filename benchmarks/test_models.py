"""Patched models, eager and compiled, against stock transformers."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from transformers import AutoModel

from benchmarks import models
from benchmarks.cases import ON_GPU
from benchmarks.machine import DEVICE, EMULATES_BF16
from benchmarks.models import first_token, patched
from benchmarks.timing import OURS, race, skip_if_emulated, tolerance_for
from mmkernels.training.assemble import assemble


def stock_and_patched(model: Any) -> dict[str, Any]:
    """Where torch emulates bf16, stock is many times faster in fp32, so that is the peer."""
    if EMULATES_BF16 and model.dtype == torch.bfloat16:
        return {OURS: patched(model), "stock, fp32": copy.deepcopy(model).float()}
    return {OURS: patched(model), "stock": model}


def test_lora_step(benchmark: Any, dtype: torch.dtype) -> None:
    """Forward and backward of SmolVLM-256M on one view and 64 words, with rank 16 on all linear layers."""
    peft = pytest.importorskip("peft")

    def step_of(base: Any) -> Callable[[], Any]:
        inputs = models.prompt(base, 13 if ON_GPU else 1, 64, text=64)
        labels = inputs["input_ids"].clone()
        labels[:, :-32] = -100
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()

        def step() -> tuple[torch.Tensor, torch.Tensor]:
            model.zero_grad()
            loss = model(**inputs, labels=labels, use_cache=False).loss
            loss.backward()
            return loss.detach(), torch.cat([w.grad.flatten() for w in model.parameters() if w.requires_grad])

        return step

    providers = {name: step_of(model) for name, model in stock_and_patched(models.smolvlm(dtype)).items()}
    race(benchmark, providers, 5 * tolerance_for(dtype), cpu_rounds=1, memory=ON_GPU)


def test_qwen_tower(benchmark: Any, dtype: torch.dtype) -> None:
    """One image of 224 pixels a side, or 896 on a GPU."""
    side = 64 if ON_GPU else 16
    patches, grid = torch.randn(side**2, 1176, device=DEVICE).to(dtype), torch.tensor([[1, side, side]], device=DEVICE)
    providers = {
        name: partial(lambda tower: tower(patches.to(tower.dtype), grid_thw=grid).pooler_output, tower)
        for name, tower in stock_and_patched(models.qwen_tower(dtype)).items()
    }
    with torch.no_grad():
        race(benchmark, providers, 3 * tolerance_for(dtype), cpu_rounds=1, memory=ON_GPU)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_tiny_model(benchmark: Any, mode: str, dtype: torch.dtype) -> None:
    stock = assemble("tiny", dtype=dtype)[0].to(DEVICE)
    inputs, wrap = models.prompt(stock, 1, 16, text=8), torch.compile if mode == "compiled" else lambda model: model
    providers = {OURS: first_token(wrap(patched(stock)), inputs), "stock": first_token(wrap(stock), inputs)}
    race(benchmark, providers, tolerance_for(dtype))


def test_compiled_tower(benchmark: Any, dtype: torch.dtype) -> None:
    """DINOv2-small on one image of 224 pixels a side, or 13 on a GPU. Both sides are compiled."""
    skip_if_emulated(dtype)
    stock = AutoModel.from_config(models.dinov2_small(), dtype=dtype).to(DEVICE).eval()
    pixels = torch.randn(13 if ON_GPU else 1, 3, 224, 224, device=DEVICE, dtype=dtype)
    variants = {OURS: torch.compile(patched(stock)), "stock": torch.compile(stock)}
    providers = {name: partial(lambda tower: tower(pixels)[0], tower) for name, tower in variants.items()}
    with torch.no_grad():
        race(benchmark, providers, tolerance_for(dtype), cpu_rounds=10)
