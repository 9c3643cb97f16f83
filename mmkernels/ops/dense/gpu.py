from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops import tiles as tables
from mmkernels.ops.dense import kernels
from mmkernels.ops.routed.arguments import Projection
from mmkernels.ops.routed.gpu import fits_tma, present_biases, project
from mmkernels.runtime import gpu


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """For graphs traced on a CPU. Eager GPU code calls torch's linear itself."""
    out.copy_(torch.nn.functional.linear(x, weight, bias))


def _share_programs(tile_counts: Sequence[int], programs: int) -> list[int]:
    """How many programs each projection gets, so that the one with most tiles has as few as can be."""
    waves = gpu.ceil_div(sum(tile_counts), programs)
    while sum(shares := [gpu.ceil_div(count, waves) for count in tile_counts]) > max(programs, len(tile_counts)):
        waves += 1
    return shares


def dense_qkv(x: Tensor, *rest: Any) -> None:
    """Without TMA, this is the routed kernel with no plan."""
    weights, biases, outputs = gpu.contiguous(*rest[:6:2]), rest[1:6:2], rest[6:]
    rows, widths = gpu.dense_rows(x.flatten(0, 1)), tuple(output.shape[2] for output in outputs)
    tiles = tables.lookup("dense_forward", x, tables.wave_class(x.device, len(rows), x.shape[2], sum(widths), 1))
    wants_tma = tiles.get("TMA", False)
    if not (wants_tma and all(width % 8 == 0 for width in widths) and fits_tma((rows, *weights))):
        projections = [Projection(weight, weight, bias, None) for weight, bias in zip(weights, biases, strict=True)]
        return project(rows[None], None, None, projections, outputs, tiles=None if wants_tma else tiles)
    del tiles["TMA"], tiles["PRECISION"]
    row_tiles = gpu.ceil_div(len(rows), tiles["BLOCK_M"])
    tile_counts = [row_tiles * gpu.ceil_div(width, tiles["BLOCK_N"]) for width in widths]
    shares = _share_programs(tile_counts, gpu.multiprocessors(x.device))
    filled, has_bias = present_biases(weights, biases)
    gpu.launch_with_descriptors(
        kernels.dense_forward,
        sum(shares),
        x,
        *(rows, rows.stride(0), len(rows), weights, filled, outputs, shares[0], shares[0] + shares[1]),
        HAS_BIAS=has_bias,
        DEPTH=x.shape[2],
        WIDTHS=widths,
        **{"WARP_SPECIALIZE": False, **tiles},
    )
