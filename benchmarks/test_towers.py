"""Models that spend their time in a large tower, each side both eager and compiled."""

from functools import partial
from typing import Any

import pytest
import torch

from benchmarks import models
from benchmarks.cases import ON_GPU
from benchmarks.machine import DEVICE
from benchmarks.models import first_token, patched, twin
from benchmarks.timing import OURS, race, skip_if_emulated, tolerance_for
from mmkernels.hf.core.overrides import override
from mmkernels.nn.plain import fast_linear


def compile_tower(model: Any) -> Any:
    for layer in model.model.vision_model.encoder.layers:
        layer.compile()
    return model


@pytest.mark.parametrize("views", [1, 13] if ON_GPU else [1])
def test_smolvlm_prefill(benchmark: Any, views: int, dtype: torch.dtype) -> None:
    skip_if_emulated(dtype)
    stock = models.smolvlm(dtype)
    variants = {
        OURS: patched(stock, visual_experts=True),
        "stock": stock,
        "stock, compiled tower": compile_tower(twin(stock)),
        f"{OURS}, compiled tower": compile_tower(patched(stock, visual_experts=True)),
    }
    if not ON_GPU:
        variants[f"{OURS}, its choice of GEMM alone"] = gemm_only = twin(stock)
        for layer in (module for module in gemm_only.modules() if type(module) is torch.nn.Linear):
            override(layer, "forward", fast_linear)
    inputs = models.prompt(stock, views, 64)
    providers = {name: first_token(model, inputs) for name, model in variants.items()}
    race(benchmark, providers, 3 * tolerance_for(dtype), cpu_rounds=2, memory=ON_GPU)


@pytest.mark.parametrize("views", [1, 5, 13] if ON_GPU else [1])
def test_clip_tower(benchmark: Any, views: int, dtype: torch.dtype) -> None:
    skip_if_emulated(dtype)
    stock, pixels = models.clip_large(dtype, 336), torch.randn(views, 3, 336, 336, device=DEVICE, dtype=dtype)
    variants = {
        OURS: patched(stock),
        "stock": stock,
        "stock, compiled": torch.compile(twin(stock)),
        f"{OURS}, compiled": torch.compile(patched(stock)),
    }
    if ON_GPU:
        variants[f"{OURS}, graphs"] = patched(stock, cuda_graphs=True)
    providers = {name: partial(lambda m: m(pixels)[0], model) for name, model in variants.items()}
    with torch.no_grad():
        race(benchmark, providers, tolerance_for(dtype), cpu_rounds=2, memory=ON_GPU)
