"""Compare every kernel with fp64 on this machine. Exits 1 on a mismatch."""

import argparse
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import mmkernels
from mmkernels.cli import common
from mmkernels.ops.decoder_attention.op import decoder_attention
from mmkernels.ops.decoder_step.cpu import run_layers
from mmkernels.ops.decoder_step.layer import Settings, Weights, run_layer, shapes
from mmkernels.ops.dense.op import fused_qkv
from mmkernels.ops.low_rank.op import low_rank_linear
from mmkernels.runtime import verdicts
from mmkernels.runtime.accuracy import compare, excess_errors
from mmkernels.runtime.backends import KERNEL_DTYPES, obstacle
from mmkernels.runtime.gpu_calls import KernelRefused
from mmkernels.runtime.registry import OPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_device(parser)


def _cases(device: torch.device, dtype: torch.dtype) -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    def randn(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape) * scale).to(device, dtype)

    mask, bounds = (torch.rand(2, 150) < 0.7).to(device), torch.tensor([0, 40, 190, 300], device=device)
    image = (torch.arange(700, device=device).roll(30) < 576)[None]
    experts = [[randn(width, 128, scale=0.09) for width in (256, 64, 64)] for _ in range(2)]
    rope = randn(1, 150, 64), randn(1, 150, 64)
    cases: dict[str, tuple[Callable[..., Any], list[Any]]] = {
        "window_merge": (lambda x: mmkernels.window_merge(x, (24, 23), 2, prefix=1), [randn(2, 553, 136)]),
        "window_merge_packed": (lambda x: mmkernels.window_merge_packed(x, [(7, 5), (4, 6)], 3), [randn(59, 136)]),
        "routed_linear": (
            lambda x, *rest: mmkernels.routed_linear(x, mmkernels.route(mask), *rest),
            [randn(2, 150, 128), experts[0][0], experts[1][0], randn(256), randn(256)],
        ),
        "routed_qkv": (
            lambda x, *weights: mmkernels.routed_qkv(x, mmkernels.route(mask), *weights, head_dim=64, rope=rope),
            [randn(2, 150, 128), *experts],
        ),
        "routed_linear, long": (
            lambda x, *rest: mmkernels.routed_linear(x, mmkernels.route(image), *rest),
            [randn(1, 700, 128), experts[0][0], experts[1][0]],
        ),
        "inject_prefix": (
            lambda *parts: mmkernels.inject_prefix(*parts[:3], norm_weight=parts[3], norm_bias=parts[4]),
            [randn(3, 49, 136), randn(3, 136), randn(50, 136), randn(136), randn(136)],
        ),
        "prefix_attention": (mmkernels.prefix_attention, [randn(1, 2, 577, 64) for _ in range(3)]),
        "prefix_attention, masked": (
            lambda *qkv: mmkernels.prefix_attention(*qkv, key_mask=mask),
            [randn(2, 2, 150, 72) for _ in range(3)],
        ),
        "prefix_attention, packed": (
            lambda *qkv: mmkernels.prefix_attention(*qkv, cu_seqlens=bounds),
            [randn(1, 2, 300, 80) for _ in range(3)],
        ),
        "add_layer_norm": (mmkernels.add_layer_norm, [randn(70, 136), randn(70, 136), randn(136), randn(136)]),
        "bias_activation": (lambda x, bias: mmkernels.bias_activation(x, bias, "gelu"), [randn(70, 136), randn(136)]),
        "rms_norm": (mmkernels.rms_norm, [randn(70, 136), randn(136)]),
        "gated_activation": (lambda x, up: mmkernels.gated_activation(x, up, "silu"), [randn(70, 136), randn(70, 136)]),
        "dense_qkv": (fused_qkv, [randn(2, 150, 128), *[part for weight in experts[0] for part in (weight, None)]]),
        "dense_qkv, one token": (
            fused_qkv,
            [randn(1, 1, 128), *[part for weight in experts[0] for part in (weight, randn(len(weight)))]],
        ),
    }
    if device.type == "cpu":
        cases["decoder_attention"] = (
            lambda q, k, v: decoder_attention(q, k, v, None, True, 0.125),
            [randn(1, heads, 150, 64) for heads in (4, 2, 2)],
        )
        cases["low_rank_linear"] = (
            lambda x, weight, down, up: low_rank_linear(x, weight, None, down, up, None, 0.5),
            [randn(2, 150, 128), experts[0][0], randn(16, 128, scale=0.09), randn(256, 16, scale=0.25)],
        )
    return cases


def _check(function: Callable[..., Any], inputs: list[Any]) -> tuple[str, str]:
    """The back ends that ran, and the result. A GPU kernel must pass its first-use check too."""
    for op in OPS.values():
        op.forget()
    with mmkernels.trace() as ran, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KernelRefused)
        problems = compare(function, mmkernels.backend("reference")(function), inputs)[1]
    problems += [str(warning.message) for warning in caught if warning.category is KernelRefused]
    back_ends = ", ".join(sorted({where for _, where in ran} - {"reference"}))
    return back_ends, "; ".join(problems) or ("ok" if back_ends else "did not run")


def _check_decoder_step(dtype: torch.dtype) -> tuple[str, str]:
    """It serves only inference, so it has no gradients to compare."""
    settings = Settings(1e-5, 1e-5, 1e-5, 1e-5, 0.125, 3)
    weights = [
        (torch.randn(shape) * shape[-1] ** (0.5 - len(shape) / 2)).to(dtype) for shape in shapes(136, 300, 4, 2, 64)
    ]
    x, cos, sin, *cache = [
        torch.randn(shape).to(dtype) for shape in [(2, 1, 136), *[(2, 1, 64)] * 2, *[(2, 2, 150, 64)] * 2]
    ]

    def attend(q: Tensor, *added: Tensor) -> Tensor:
        k, v = [torch.cat((held[:, :, :-1].to(q), new), 2) for held, new in zip(cache, added, strict=True)]
        return decoder_attention(q, k, v, None, False, settings.scale).reshape(len(q), 1, -1)

    def plainly(dtype: torch.dtype) -> Tensor:
        with mmkernels.backend("reference"):
            own = Weights._make(weight.to(dtype) for weight in weights)
            return run_layer(x.to(dtype), (cos.to(dtype), sin.to(dtype)), own, settings, attend)

    with mmkernels.trace() as ran:
        actual = run_layers(x, (cos, sin), None, weights, cache, settings)
    problems = excess_errors("the output", actual, plainly(dtype), plainly(torch.float64), 2)
    return ", ".join(where for _, where in ran), "; ".join(problems) or "ok"


def run(arguments: argparse.Namespace) -> int:
    torch.manual_seed(0)
    if reason := obstacle(arguments.device):
        raise ValueError(f"no kernels are active on {arguments.device}, because {reason}")
    if arguments.device.type == "cuda":
        verdicts.forget(arguments.device)
    rows = [
        (name, str(dtype), *_check(function, inputs))
        for dtype in KERNEL_DTYPES
        for name, (function, inputs) in _cases(arguments.device, dtype).items()
    ]
    if arguments.device.type == "cpu":
        rows += [("decoder_step, forward only", str(dtype), *_check_decoder_step(dtype)) for dtype in KERNEL_DTYPES]
    common.print_table(("op, forward and backward", "dtype", "back end", "result"), rows)
    failed = sum(row[3] != "ok" for row in rows)
    print(f"{len(rows) - failed} passed, {failed} failed")
    return int(failed > 0)
