"""Modules, patched models, compiled models and training steps against stock transformers."""

import copy
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache

import mmkernels
from benchmarks import cases, models, peers
from benchmarks.cases import ON_GPU
from benchmarks.machine import DEVICE
from benchmarks.timing import OURS, check_values, race, relative_error, tolerance_for
from mmkernels.hf.core.overrides import override
from mmkernels.nn.plain import fast_linear
from mmkernels.runtime import gemm
from mmkernels.training.assemble import assemble


def twin(model: Any) -> Any:
    """Another model on the same weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def patched(model: Any, **options: Any) -> Any:
    model = twin(model)
    mmkernels.patch(model, **options)
    return model


def first_token(model: Any, inputs: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
    return torch.no_grad()(lambda: model(**inputs, logits_to_keep=1).logits)


def flops_of(function: Callable[[], Any]) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it misses the CPU's fused SDPA
        function()
    return counter.get_total_flops()


def skip_if_emulated(dtype: torch.dtype) -> None:
    if not ON_GPU and dtype not in gemm.NATIVE_DTYPES:
        pytest.skip("without instructions for this type, stock takes minutes")


def compile_tower(model: Any) -> Any:
    for layer in model.model.vision_model.encoder.layers:
        layer.compile()
    return model


def test_attention_module(benchmark: Any, dtype: torch.dtype) -> None:
    """One view of CLIP-L/336, or 13 on a GPU."""
    stock = torch.nn.MultiheadAttention(1024, 16, batch_first=True, device=DEVICE, dtype=dtype).eval()
    module, x = (
        mmkernels.nn.PrefixAttention.from_multihead_attention(stock),
        torch.randn(13 if ON_GPU else 1, 577, 1024).to(DEVICE, dtype),
    )
    with torch.no_grad():
        race(
            benchmark,
            {OURS: lambda: module(x), "stock": lambda: stock(x, x, x, need_weights=False)[0]},
            tolerance_for(dtype),
        )


def test_merger_module(benchmark: Any, dtype: torch.dtype) -> None:
    """5 views of CLIP-L/336 at window 2, with a projector to width 1536."""
    projector = torch.nn.Linear(1024, 1536, device=DEVICE, dtype=dtype)
    module, x = mmkernels.nn.VisualMerger.from_projector(projector, 2), torch.randn(5, 577, 1024).to(DEVICE, dtype)
    providers = {OURS: lambda: module(x, (24, 24), prefix=1), "stock": lambda: projector(peers.avg_pool(x, 24, 2, 1))}
    with torch.no_grad():
        race(benchmark, providers, tolerance_for(dtype))


def test_routed_module(benchmark: Any, dtype: torch.dtype) -> None:
    """Qwen2-1.5B's projections on 2 x 333 tokens, against gather/scatter. The plan is made inside the timing."""
    module = mmkernels.nn.RoutedQKV(1536, 12, 2, device=DEVICE, dtype=dtype)
    x, *rope = (torch.randn(2, 333, width).to(DEVICE, dtype) for width in (1536, 128, 128))
    mask = (torch.arange(666, device=DEVICE).roll(9) < 576).view(2, 333)
    pairs = [[getattr(module, f"{letter}_{kind}").weight for kind in ("proj", "expert")] for letter in "qkv"]
    providers = {
        OURS: lambda: module(x, mmkernels.route(mask), rope),
        "stock": lambda: peers.finish(*[peers.gather_scatter(x, mask, *pair) for pair in pairs], *rope),
    }
    with torch.no_grad():
        race(benchmark, providers, tolerance_for(dtype))


@pytest.mark.parametrize("views", [1, 13] if ON_GPU else [1])
def test_smolvlm_prefill(benchmark: Any, views: int, dtype: torch.dtype) -> None:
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
    race(benchmark, providers, 3 * tolerance_for(dtype), flops=flops_of(providers["stock"]))


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_tiny_model(benchmark: Any, mode: str, dtype: torch.dtype) -> None:
    stock = assemble("tiny", dtype=dtype)[0].to(DEVICE)
    inputs, wrap = models.prompt(stock, 1, 16, text=8), torch.compile if mode == "compiled" else lambda model: model
    providers = {OURS: first_token(wrap(patched(stock)), inputs), "stock": first_token(wrap(stock), inputs)}
    race(benchmark, providers, tolerance_for(dtype))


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
    providers = {name: partial(lambda m: m(pixels)[0], model) for name, model in variants.items()}
    with torch.no_grad():
        race(benchmark, providers, tolerance_for(dtype), flops=flops_of(providers["stock"]))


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
    race(benchmark, providers, 5 * tolerance_for(dtype), saved_bytes=models.saved_bytes(providers))


@pytest.mark.parametrize("work", ["first token", "training step"])
def test_ten_times_the_views(benchmark: Any, work: str) -> None:
    model = patched(trainable_reference(torch.bfloat16 if ON_GPU else torch.float32), labelled_loss=True)

    def provider(views: int) -> Callable[[], Any]:
        if work == "training step":
            return training_step(model, views)
        return first_token(model.eval(), models.prompt(model, views, 144))

    race(benchmark, {"1 view": provider(1), "10 views": provider(10)}, None)


def test_merger_windows(benchmark: Any) -> None:
    """MammothModa's cost table: the first token of the reference model. Pooling changes the maths."""
    base, views = models.reference(torch.bfloat16 if ON_GPU else torch.float32), 13 if ON_GPU else 3
    providers = {
        f"window {window}": first_token(
            patched(base, merge_window=window), models.prompt(base, views, (24 // window) ** 2)
        )
        for window in (1, 2, 3, 4, 6, 8)
    }
    race(benchmark, providers, None, views=views)


def test_prompt_cls(benchmark: Any) -> None:
    """PIP-MM's cost table: a whole answer from the reference model. Halving changes the maths."""
    base = models.reference(torch.bfloat16 if ON_GPU else torch.float32)
    views, length = (5, 128) if ON_GPU else (1, 16)

    def answer(per_view: int, **options: Any) -> Callable[[], torch.Tensor]:
        inputs = models.prompt(base, views, per_view)
        return partial(
            patched(base, **options).generate, **inputs, min_new_tokens=length, max_new_tokens=length, do_sample=False
        )

    providers = {
        "plain CLS": answer(576),
        "prompt CLS": answer(576, prompt_cls=True),
        "prompt CLS, half the tokens": answer(288, prompt_cls=True, merge_window=(1, 2)),
    }
    race(benchmark, providers, None, views=views, answer_tokens=length)
