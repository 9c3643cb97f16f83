"""Each op against its peers, and the machine's own limits in the same run."""

from functools import partial
from typing import Any

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import mmkernels
from benchmarks import cases, peers
from benchmarks.cases import FORWARD, LLMS, ON_GPU, TOWERS, name_of
from benchmarks.machine import DEVICE
from benchmarks.timing import OURS, race, skip_if_emulated, tolerance_for, with_backward
from mmkernels.images.split import fitted_size
from mmkernels.ops.decoder_attention.op import decoder_attention


def randn(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).mul_(scale).to(dtype)


def race_on(
    benchmark: Any, functions: dict[str, Any], inputs: list[torch.Tensor], direction: str, **facts: Any
) -> None:
    providers = {name: with_backward(function, inputs, direction) for name, function in functions.items()}
    race(benchmark, providers, tolerance_for(inputs[0].dtype), graphs=direction != cases.BACKWARD, **facts)


def test_limits(benchmark: Any, dtype: torch.dtype) -> None:
    skip_if_emulated(dtype)
    size = 8192 if ON_GPU else 1024
    source, matrix = randn(dtype, 2**28 // dtype.itemsize), randn(dtype, size, size)
    providers = {"copy": partial(torch.empty_like(source).copy_, source), "GEMM": partial(F.linear, matrix, matrix)}
    providers |= {} if ON_GPU else {"oneDNN GEMM": partial(peers.onednn_linear, matrix, matrix)}
    race(benchmark, providers, None, graphs=True, bytes=2 * source.nbytes, flops=2 * size**3)


@pytest.mark.parametrize("case", cases.ATTENTION, ids=name_of)
def test_attention(benchmark: Any, case: tuple, dtype: torch.dtype) -> None:
    skip_if_emulated(dtype)
    name, views, direction = case
    tower = TOWERS[name]
    qkv = [randn(dtype, views, tower.tokens, tower.heads, tower.head_dim).transpose(1, 2) for _ in range(3)]
    functions = {OURS: partial(mmkernels.prefix_attention, prefix=tower.prefix)}
    functions |= peers.attention_peers(
        direction == FORWARD,
        with_flex=name in (("CLIP-L/224", "CLIP-L/336", "InternViT-300M") if ON_GPU else ("CLIP-L/224",)),
    )
    flops = 4 * views * tower.tokens**2 * tower.width * (1 if direction == FORWARD else 3.5)
    race_on(benchmark, functions, qkv, direction, flops=flops)


@pytest.mark.parametrize("case", cases.ROUTED, ids=name_of)
def test_routed_qkv(benchmark: Any, case: tuple, dtype: torch.dtype) -> None:
    """Both experts hold the same values, so that the dense peers, which do less, can be checked too."""
    skip_if_emulated(dtype)
    name, tokens, kind, direction = case
    llm = LLMS[name]
    widths = [count * llm.head_dim for count in (llm.heads, llm.kv_heads, llm.kv_heads)]
    x, text = randn(dtype, 1, tokens, llm.width), [randn(dtype, width, llm.width, scale=0.02) for width in widths]
    visual, angles = [weight.clone() for weight in text], [randn(dtype, 1, tokens, llm.head_dim) for _ in range(2)]
    places = torch.randperm(tokens) if kind == "scattered" else torch.arange(tokens).roll(tokens // 16)
    mask = (places < tokens * 7 // 8)[None].to(DEVICE)
    plan, fast_finish = None if kind == "decode" else mmkernels.route(mask), peers.compiled(peers.finish)

    def dense(linear: Any, finish: Any, x: torch.Tensor, *weights: torch.Tensor) -> Any:
        return finish(*[linear(x, weight) for weight in weights[:3]], *angles)

    functions = {
        OURS: lambda x, *w: mmkernels.routed_qkv(x, plan, w[:3], w[3:], head_dim=llm.head_dim, rope=angles),
        "gather/scatter": lambda x, *w: peers.finish(
            *[peers.gather_scatter(x, mask, *w[i::3]) for i in range(3)], *angles
        ),
        "dense": partial(dense, F.linear, peers.finish),
        "dense, compiled RoPE": partial(dense, F.linear, fast_finish),
    }
    if direction == FORWARD and plan is not None:
        stacked, order = torch.stack([torch.cat(text), torch.cat(visual)]), plan.order.flatten().long()
        ends = torch.cat((plan.text_count, plan.text_count.new_tensor([tokens])))
        functions["grouped_mm"] = lambda x, *_: fast_finish(
            *peers.grouped_mm(x, order, ends, stacked).split(widths, 2), *angles
        )
        functions |= {} if ON_GPU else {"dense oneDNN, compiled RoPE": partial(dense, peers.onednn_linear, fast_finish)}
    providers = {}
    for label, function in functions.items():
        inputs = [x, *text] if label.startswith("dense") else [x, *text, *visual]
        run = with_backward(function, inputs, direction)
        providers[label] = run if direction == FORWARD else lambda run=run: run()[0]  # only dX is common to all
    flops = 2 * tokens * llm.width * sum(widths) * (1 if direction == FORWARD else 3)
    race(benchmark, providers, tolerance_for(dtype), graphs=True, flops=flops)


@pytest.mark.parametrize("case", cases.MERGE, ids=name_of)
def test_merge(benchmark: Any, case: tuple, dtype: torch.dtype) -> None:
    name, views, window, direction = case
    tower = TOWERS[name]
    x, geometry = (
        randn(dtype, views, tower.tokens, tower.width),
        {"side": tower.side, "window": window, "prefix": tower.prefix},
    )
    functions = {
        OURS: partial(mmkernels.window_merge, grid=(tower.side, tower.side), window=window, prefix=tower.prefix),
        "eager, with transposes": partial(peers.avg_pool, **geometry),
        "eager, channels last": partial(peers.avg_pool_channels_last, **geometry),
        "torch.compile": peers.compiled(partial(peers.window_mean, **geometry)),
    }
    race_on(benchmark, functions, [x], direction, bytes=x.nbytes + x.nbytes // window**2)


@pytest.mark.skipif(ON_GPU, reason="a patched model uses SDPA there")
@pytest.mark.parametrize("case", cases.DECODER_ATTENTION, ids=name_of)
def test_decoder_attention(benchmark: Any, case: tuple, dtype: torch.dtype) -> None:
    skip_if_emulated(dtype)
    name, new, total, direction = case
    if new == 1 and dtype == torch.float32:
        pytest.skip("a patched model uses SDPA there")
    llm, causal = LLMS[name], new == total
    shapes = [(new, llm.heads), (total, llm.kv_heads), (total, llm.kv_heads)]
    qkv = [randn(dtype, 1, *shape, llm.head_dim).transpose(1, 2) for shape in shapes]
    qkv[1:] = [x if causal else x.contiguous() for x in qkv[1:]]  # as a cache holds them
    mask = None if causal or new == 1 else torch.ones(1, new, total, dtype=torch.bool).tril(total - new)
    functions = {
        OURS: partial(decoder_attention, mask=mask, causal=causal, scale=llm.head_dim**-0.5),
        "SDPA": partial(
            F.scaled_dot_product_attention,
            attn_mask=None if mask is None else mask[None],
            is_causal=causal,
            enable_gqa=True,
        ),
    }
    race_on(benchmark, functions, qkv, direction)


@pytest.mark.parametrize("size", [(480, 640), (1080, 1920), (3000, 4000)], ids=name_of)
def test_split_image(benchmark: Any, size: tuple[int, int]) -> None:
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), dtype=np.uint8))
    image = coarse.resize(size[::-1], Image.Resampling.BILINEAR)
    providers = {
        OURS: lambda: mmkernels.split_image(image)[0],
        "PIL": partial(peers.pil_split, image, fitted_size(*size, 336, 12)),
    }
    race(benchmark, providers, 1e-2, memory=False)


@pytest.mark.parametrize("direction", [FORWARD, cases.BOTH])
@pytest.mark.parametrize("op", ["add_layer_norm", "rms_norm", "bias_activation", "gated_activation", "inject_prefix"])
@pytest.mark.parametrize("name", ["CLIP-L/336", "tiny"])
def test_tower_op(benchmark: Any, name: str, op: str, direction: str, dtype: torch.dtype) -> None:
    """On 5 views."""
    tokens, width = TOWERS[name].tokens, TOWERS[name].width
    narrow, wide = (5, tokens, width), (5, tokens, 4 * width)
    shapes, fused, eager = {
        "add_layer_norm": ([narrow, narrow, (width,), (width,)], mmkernels.add_layer_norm, peers.add_layer_norm),
        "rms_norm": ([narrow, (width,)], mmkernels.rms_norm, peers.llama_norm),
        "bias_activation": ([wide, wide[2:]], partial(mmkernels.bias_activation, kind="quick_gelu"), peers.quick_gelu),
        "gated_activation": ([wide, wide], partial(mmkernels.gated_activation, kind="silu"), peers.swiglu),
        "inject_prefix": ([(5, tokens - 1, width), (5, width), narrow[1:]], mmkernels.inject_prefix, peers.inject),
    }[op]
    inputs, functions = (
        [randn(dtype, *shape) for shape in shapes],
        {OURS: fused, "eager": eager, "torch.compile": peers.compiled(eager)},
    )
    providers = {name: with_backward(function, inputs, direction) for name, function in functions.items()}
    # torch's CPU LayerNorm sums its weight's gradient in bf16, too coarsely to check against.
    race(
        benchmark,
        {name: lambda run=run: run()[0] for name, run in providers.items()},
        tolerance_for(dtype),
        graphs=True,
    )
