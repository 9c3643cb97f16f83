"""What `mmkernels tune` races: for each class of shape, one real case and the configurations to try on it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmkernels.ops.attention.op import prefix_attention
from mmkernels.ops.dense.op import dense_qkv
from mmkernels.ops.routed.op import routed_qkv
from mmkernels.ops.routed.plan import route
from mmkernels.runtime import gpu, tuning

Run = Callable[[], Any]


class Race(NamedTuple):
    key: str
    candidates: list[tuning.Config]
    prepare: Callable[[], Run]


def _grid(**choices: tuple[int, ...]) -> list[tuning.Config]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


_ATTENTION_TILES = _grid(BLOCK_OWN=(64,), BLOCK_SWEPT=(32, 64, 128), num_warps=(4,), num_stages=(2, 3))
_ATTENTION_TILES += _grid(BLOCK_OWN=(128,), BLOCK_SWEPT=(32, 64, 128), num_warps=(4, 8), num_stages=(3,))
_PRODUCT_TILES = _grid(BLOCK_M=(128,), BLOCK_N=(128, 256), BLOCK_K=(32, 64), num_warps=(8,), num_stages=(3, 4, 5))
_PRODUCT_TILES += _grid(BLOCK_M=(64,), BLOCK_N=(64, 128), BLOCK_K=(64,), num_warps=(4,), num_stages=(3, 5))
_TMA_TILES = [tiles | {"TMA": False} for tiles in _PRODUCT_TILES]
_TMA_TILES += [tiles | {"TMA": True} for tiles in _PRODUCT_TILES if tiles["BLOCK_M"] == 128 and tiles["BLOCK_K"] == 64]
_ROUTES: list[tuning.Config] = [{"library": False}, {"library": True}]
_LENGTHS = {"short": 577, "long": 1025}
_TOKENS = {"few": 384, "many": 8192}


def _randn(device: torch.device, *shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16) * scale


def _timed_part(forward: Run, leaves: list[Tensor]) -> Run:
    """Forward alone, or with `leaves`, their backward alone."""
    if not leaves:
        return forward
    for leaf in leaves:
        leaf.requires_grad_()
    outputs = forward()
    return partial(torch.autograd.grad, outputs, leaves, [torch.randn_like(out) for out in outputs], retain_graph=True)


def _attention(device: torch.device, kernel: str, head_dim: int, length: int) -> Run:
    q, k, v = (_randn(device, 13, length, 16, head_dim).transpose(1, 2) for _ in range(3))
    q.requires_grad_(kernel == "attention_forward")  # which keeps it off the library route
    return _timed_part(lambda: [prefix_attention(q, k, v)], [q, k, v] if "grad" in kernel else [])


def _routed(device: torch.device, kernel: str, tokens: int) -> Run:
    x, plan = _randn(device, 1, tokens, 4096), route(torch.arange(tokens, device=device)[None] >= tokens // 8)
    text, visual = ([_randn(device, width, 4096, scale=0.02) for width in (4096, 1024, 1024)] for _ in range(2))
    rope = _randn(device, 1, tokens, 128), _randn(device, 1, tokens, 128)
    leaves = {"routed_forward": [], "routed_input_grad": [x], "routed_weight_grad": text + visual}[kernel]
    return _timed_part(lambda: routed_qkv(x, plan, text, visual, head_dim=128, rope=rope), leaves)


def _dense(device: torch.device, tokens: int) -> Run:
    weights, biases = [_randn(device, 1024, 1024, scale=0.03) for _ in range(3)], [_randn(device, 1024)] * 3
    return partial(dense_qkv, _randn(device, 1, tokens, 1024), weights, biases)


def races(device: torch.device) -> Iterator[Race]:
    """Tiles come first, so that the library routes meet the tuned kernels."""
    kernels = ("attention_forward", "attention_grad_q", "attention_grad_kv")
    for kernel, (name, head_dim), size in product(kernels, {"d64": 64, "d96": 80, "d128": 128}.items(), _LENGTHS):
        yield Race(
            f"{kernel}/half/{name}/{size}",
            _ATTENTION_TILES,
            partial(_attention, device, kernel, head_dim, _LENGTHS[size]),
        )
    for kernel, size in product(("routed_forward", "routed_input_grad", "routed_weight_grad"), _TOKENS):
        tiles = _TMA_TILES if kernel != "routed_weight_grad" and size == "many" else _PRODUCT_TILES
        yield Race(f"{kernel}/half/{size}", tiles, partial(_routed, device, kernel, _TOKENS[size]))
    for head_dim in (64, 72, 80, 88, 112, 128):
        yield Race(
            f"attention_inference/half/{head_dim}", _ROUTES, partial(_attention, device, "inference", head_dim, 1025)
        )
    for size, tokens in _TOKENS.items():
        yield Race(f"dense_qkv/half/{size}", _ROUTES, partial(_dense, device, tokens))


def run_race(race: Race, device: torch.device, measure: Callable[[Run], float]) -> list[tuple[float, tuning.Config]]:
    """Times, fastest first, of the present configuration and of every candidate that fits and gives its values."""
    from triton.runtime.errors import OutOfResources

    run, present = race.prepare(), tuning.stored(gpu.architecture(device), race.key)
    expected, results = run(), []
    for config in [present, *[candidate for candidate in race.candidates if candidate != present]]:
        tuning.trial[race.key] = config
        try:
            if agrees(run(), expected):
                results.append((measure(run), config))
        except OutOfResources:
            continue
        finally:
            tuning.trial.clear()
    return sorted(results, key=lambda result: result[0])


def agrees(actual: list[Tensor], expected: list[Tensor]) -> bool:
    """Within a few bf16 roundings of the largest value."""
    return all((a - b).abs().max() <= 2**-5 * b.abs().max() for a, b in zip(actual, expected, strict=True))
