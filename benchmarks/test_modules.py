"""The modules against what they replace."""

from typing import Any

import torch

import mmkernels
from benchmarks import peers
from benchmarks.cases import ON_GPU
from benchmarks.machine import DEVICE
from benchmarks.timing import OURS, race, skip_if_emulated, tolerance_for


def test_attention_module(benchmark: Any, dtype: torch.dtype) -> None:
    """One view of CLIP-L/336, or 13 on a GPU."""
    skip_if_emulated(dtype)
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
    skip_if_emulated(dtype)
    projector = torch.nn.Linear(1024, 1536, device=DEVICE, dtype=dtype)
    module, x = mmkernels.nn.VisualMerger.from_projector(projector, 2), torch.randn(5, 577, 1024).to(DEVICE, dtype)
    providers = {OURS: lambda: module(x, (24, 24), prefix=1), "stock": lambda: projector(peers.avg_pool(x, 24, 2, 1))}
    with torch.no_grad():
        race(benchmark, providers, tolerance_for(dtype))


def test_routed_module(benchmark: Any, dtype: torch.dtype) -> None:
    """Qwen2-1.5B's projections on 2 x 333 tokens, against gather/scatter. The plan is made inside the timing."""
    skip_if_emulated(dtype)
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
