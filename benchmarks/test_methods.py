"""What the papers' methods cost and save in whole models."""

import copy
import gc
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import pytest
import torch
from transformers import DynamicCache

import mmkernels
from benchmarks import cases, models, turns
from benchmarks.cases import ON_GPU
from benchmarks.machine import DEVICE
from benchmarks.models import first_token, patched, twin
from benchmarks.timing import OURS, check_values, race, relative_error, skip_if_emulated, tolerance_for


@pytest.fixture(autouse=True)
def whole_card() -> Iterator[None]:
    """Several 7B models would not fit."""
    with turns.alone():
        yield
        gc.collect()
        torch.cuda.empty_cache()


def test_merger_windows(benchmark: Any) -> None:
    """MammothModa's cost table: the first token of the reference model. Pooling changes the maths."""
    base, views = models.reference(torch.bfloat16 if ON_GPU else torch.float32), 13 if ON_GPU else 1
    providers = {
        f"window {window}": first_token(
            patched(base, merge_window=window), models.prompt(base, views, (24 // window) ** 2)
        )
        for window in (1, 2, 3, 4, 6, 8)
    }
    race(benchmark, providers, None, cpu_rounds=2, gpu_rounds=3, views=views)


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 128), (16, 32)] if ON_GPU else [(1, 16)])
def test_prompt_cls(benchmark: Any, batch: int, length: int) -> None:
    """PIP-MM's cost table: a whole answer from the reference model. Halving changes the maths.

    The prompt CLS is all paid for before the first token, where its cost is not lost in the noise of decoding.
    """
    base = models.reference(torch.bfloat16 if ON_GPU else torch.float32)
    views = 5 if ON_GPU else 1

    def answer(per_view: int, **options: Any) -> Callable[[], torch.Tensor]:
        inputs = models.prompt(base, views, per_view, batch=batch)
        return partial(
            patched(base, **options).generate, **inputs, min_new_tokens=length, max_new_tokens=length, do_sample=False
        )

    providers = {
        "plain CLS": answer(576),
        "prompt CLS": answer(576, prompt_cls=True),
        "prompt CLS, half the tokens": answer(288, prompt_cls=True, merge_window=(1, 2)),
    }
    race(
        benchmark,
        providers,
        None,
        cpu_rounds=2,
        gpu_rounds=9 if length == 1 else 1,
        batch=batch,
        views=views,
        answer_tokens=length,
    )


def training_step(model: Any, views: int, back_end: str = "fused") -> Callable[[], Any]:
    inputs = models.prompt(model, views, 144, text=64 if ON_GPU else 32)
    is_prompt = torch.arange(inputs["input_ids"].shape[1], device=DEVICE) < views * 144 + 16
    inputs["labels"] = inputs["input_ids"].masked_fill(is_prompt, -100)

    def step() -> tuple[torch.Tensor, torch.Tensor]:
        with mmkernels.backend(back_end):
            loss = model(**inputs, use_cache=False).loss
            loss.backward()
        gradient = model.model.multi_modal_projector[1].weight.grad
        model.zero_grad()
        return loss.detach(), gradient

    return step


def trainable_reference(dtype: torch.dtype) -> Any:
    model = models.reference(dtype).train()
    mmkernels.patch(model, merge_window=2, visual_experts=True)
    if ON_GPU:
        model.gradient_checkpointing_enable()
    return model


def test_training_step(benchmark: Any, dtype: torch.dtype) -> None:
    """Forward and backward of the reference model with window 2 and experts, in the phase that trains everything."""
    skip_if_emulated(dtype)
    base, views = trainable_reference(dtype), 13 if ON_GPU else 1
    providers = {
        OURS: training_step(patched(base, labelled_loss=True), views),
        "stock": training_step(models.with_stock_layers(twin(base)), views, "reference"),
    }
    if ON_GPU and find_spec("liger_kernel"):
        alone = models.with_liger_loss(models.with_liger(models.with_stock_layers(twin(base))))
        providers["Liger-Kernel"] = training_step(alone, views, "reference")
        providers[f"{OURS} + Liger-Kernel"] = training_step(models.with_liger(patched(base, labelled_loss=True)), views)
    race(
        benchmark,
        providers,
        5 * tolerance_for(dtype),
        cpu_rounds=2,
        gpu_rounds=3,
        memory=ON_GPU,
        saved_bytes=models.saved_bytes(providers),
    )


@pytest.mark.parametrize("context", cases.DECODE_CONTEXTS)
def test_decode(benchmark: Any, context: int, dtype: torch.dtype) -> None:
    """One token of SmolVLM, with experts on.

    In bf16 stock is itself 4% off its fp32 logits, and as far from its own eager attention. So both are held against a
    wider type, by the tests' rule: mmkernels may have twice stock's error.
    """
    stock, token = models.smolvlm(dtype), torch.full((1, 1), 77, device=DEVICE)

    def step_of(model: Any) -> Callable[[], torch.Tensor]:
        cache, generator = DynamicCache(), torch.Generator().manual_seed(0)
        for layer in range(30):
            states = torch.randn(2, 1, 3, context, 64, generator=generator).to(DEVICE, dtype)
            cache.update(*states.to(model.dtype), layer)

        @torch.no_grad()
        def step() -> torch.Tensor:
            logits = model(input_ids=token, past_key_values=cache).logits
            cache.crop(-1)
            return logits

        return step

    exact = step_of(copy.deepcopy(stock).to(torch.float64 if dtype == torch.float32 else torch.float32))()
    providers = {OURS: step_of(patched(stock, visual_experts=True)), "stock": step_of(stock)}
    check_values(OURS, providers[OURS](), exact, 2 * relative_error(providers["stock"](), exact))
    race(benchmark, providers, None, keeps_state=True)


@pytest.mark.parametrize("work", ["first token", "training step"])
def test_ten_times_the_views(benchmark: Any, work: str) -> None:
    model = patched(trainable_reference(torch.bfloat16 if ON_GPU else torch.float32), labelled_loss=True)

    def provider(views: int) -> Callable[[], Any]:
        if work == "training step":
            return training_step(model, views)
        return first_token(model.eval(), models.prompt(model, views, 144))

    race(benchmark, {"1 view": provider(1), "10 views": provider(10)}, None, cpu_rounds=1)
