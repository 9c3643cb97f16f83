from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops import tiles as tables
from mmkernels.ops.rope.gpu import apply_rope
from mmkernels.ops.routed import kernels
from mmkernels.ops.routed.arguments import Projection, split_qkv
from mmkernels.runtime import gpu, tuning

_MAX_FUSED_HEAD = 256  # a tile must hold a whole head to rotate it
_MAX_ROW_STRIDE = 2**32  # the weight gradient holds it in 32 bits


def route(visual_mask: Tensor, order: Tensor, text_count: Tensor) -> None:
    mask = visual_mask.contiguous().view(torch.uint8)
    gpu.launch(kernels.route, 1, mask, mask, mask.numel(), order, text_count, BLOCK=4096, num_warps=8)


def _plan(tokens: Tensor, order: Tensor | None, text_count: Tensor | None) -> tuple[Any, ...]:
    return None if order is None else order.contiguous(), text_count, tokens.shape[0] * tokens.shape[1]


def fits_tma(matrices: Sequence[Tensor]) -> bool:
    return all(
        m.element_size() == 2 and m.data_ptr() % 16 == 0 and m.stride(0) % 8 == 0 and m.stride(0) >= m.shape[1]
        for m in matrices
    )


def _launch_product(kernel: Any, tokens: Tensor, col_tiles: int, *args: Any, **options: Any) -> None:
    # Each expert starts a tile of its own, which takes at most one more row of tiles than a dense product.
    tiles = (gpu.ceil_div(tokens.shape[0] * tokens.shape[1], options["BLOCK_M"]) + 1) * col_tiles
    if options["TMA"]:
        gpu.launch_with_descriptors(kernel, min(tiles, gpu.multiprocessors(tokens.device)), tokens, *args, **options)
    else:
        gpu.launch(kernel, tiles, tokens, *args, **options)


def present_biases(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> tuple[tuple[Tensor, ...], int]:
    """The biases, with its weight in the place of one that is missing, and a bit for each that is real."""
    filled = tuple(weight if bias is None else bias.contiguous() for weight, bias in zip(weights, biases, strict=True))
    return filled, sum(1 << i for i, bias in enumerate(biases) if bias is not None)


def _first_tiles(widths: Sequence[int], per_tile: int) -> tuple[int, ...]:
    return tuple(accumulate([gpu.ceil_div(width, per_tile) for width in widths], initial=0))


def project(
    x: Tensor,
    order: Tensor | None,
    text_count: Tensor | None,
    projections: Sequence[Projection],
    outputs: Sequence[Tensor],
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    tiles: tuning.Config | None = None,
) -> None:
    rows, widths = gpu.dense_rows(x.flatten(0, 1)), tuple(output.shape[2] for output in outputs)
    tiles = tiles or tables.lookup(
        "routed_forward", x, tables.wave_class(x.device, len(rows), x.shape[2], sum(widths), 2)
    )
    head_dim = padded_head = per_tile = tiles["BLOCK_N"]
    angles: tuple[Any, ...] = (None, None, 1)
    if cos is not None and sin is not None:
        head_dim, padded_head = cos.shape[2], gpu.power_of_two(cos.shape[2])
        tiles["BLOCK_N"] = max(tiles["BLOCK_N"], padded_head)
        per_tile = tiles["BLOCK_N"] // padded_head * head_dim
        angles = (cos.contiguous(), sin.contiguous(), cos.shape[0] * cos.shape[1])
    first_tiles = _first_tiles(widths, per_tile)
    # In the kernel's order: q's text and visual expert, then k's, then v's.
    weights = gpu.contiguous(*[weight for projection in projections for weight in projection[:2]])
    biases, has_bias = present_biases(weights, [bias for projection in projections for bias in projection[2:]])
    wants_tma = tiles.get("TMA", False) and head_dim == padded_head and x.shape[2] % tiles["BLOCK_K"] == 0
    tiles["TMA"] = wants_tma and fits_tma((rows, *weights))
    _launch_product(
        kernels.routed_forward,
        x,
        first_tiles[-1],
        *(rows, rows.stride(0), *_plan(x, order, text_count), weights, biases, tuple(outputs), *angles),
        HAS_BIAS=has_bias,
        DEPTH=x.shape[2],
        WIDTHS=widths,
        FIRST_TILES=first_tiles,
        HEAD_DIM=head_dim,
        PADDED_HEAD=padded_head,
        **tiles,
    )


def routed_linear(x: Tensor, order: Tensor, text_count: Tensor, *rest: Any) -> None:
    project(x, order, text_count, [Projection(*rest[:4])], rest[4:])


def routed_qkv(x: Tensor, order: Tensor, text_count: Tensor, *rest: Any) -> None:
    projections, (cos, sin, head_dim, q, k, v) = split_qkv(rest)
    if cos is None or head_dim <= _MAX_FUSED_HEAD:
        return project(x, order, text_count, projections, (q, k, v), cos, sin)
    plain_q, plain_k = torch.empty_like(q), torch.empty_like(k)
    project(x, order, text_count, projections, (plain_q, plain_k, v))
    apply_rope(plain_q, cos, sin, False, q)
    apply_rope(plain_k, cos, sin, False, k)


def routed_input_grad(
    grads: list[Tensor],
    order: Tensor,
    text_count: Tensor,
    text_weights: list[Tensor],
    visual_weights: list[Tensor],
    grad_x: Tensor,
) -> None:
    flat, depths = gpu.contiguous(*[grad.flatten(0, 1) for grad in grads]), tuple(grad.shape[2] for grad in grads)
    weights = gpu.contiguous(*[weight for pair in zip(text_weights, visual_weights, strict=True) for weight in pair])
    width = grad_x.shape[2]
    shape_class = tables.wave_class(grad_x.device, order.numel(), sum(depths), width, 2)
    tiles = tables.lookup("routed_input_grad", grad_x, shape_class)
    wants_tma = tiles.get("TMA", False) and all(depth % tiles["BLOCK_K"] == 0 for depth in depths) and width % 8 == 0
    tiles["TMA"] = wants_tma and fits_tma((*flat, *weights))
    _launch_product(
        kernels.routed_input_grad,
        grad_x,
        gpu.ceil_div(width, tiles["BLOCK_N"]),
        *(flat, *_plan(grad_x, order, text_count), weights, grad_x),
        DEPTHS=depths,
        WIDTH=width,
        **tiles,
    )


def routed_weight_grad(
    grads: list[Tensor], x: Tensor, order: Tensor, text_count: Tensor, visual: bool, biases: bool, *outputs: Tensor
) -> None:
    flat, heights = gpu.contiguous(*[grad.flatten(0, 1) for grad in grads]), tuple(grad.shape[2] for grad in grads)
    rows = gpu.dense_rows(x.flatten(0, 1))
    rows = rows if rows.stride(0) < _MAX_ROW_STRIDE else rows.contiguous()
    tiles = tables.lookup("routed_weight_grad", x, tables.product_class(len(rows), x.shape[2], sum(heights)))
    tiles["TMA"] = tiles.get("TMA", False) and all(height % 8 == 0 for height in heights) and fits_tma((*flat, rows))
    first_tiles = _first_tiles(heights, tiles["BLOCK_M"])
    (gpu.launch_with_descriptors if tiles["TMA"] else gpu.launch)(
        kernels.routed_weight_grad,
        first_tiles[-1] * (gpu.ceil_div(x.shape[2], tiles["BLOCK_N"]) + biases),
        x,
        *(flat, rows, rows.stride(0), *_plan(x, order, text_count), int(visual)),
        *(outputs[: len(grads)], outputs[len(grads) :] or None),
        HEIGHTS=heights,
        FIRST_TILES=first_tiles,
        WIDTH=x.shape[2],
        WHOLE=x.shape[2] % tiles["BLOCK_N"] == 0 and all(height % tiles["BLOCK_M"] == 0 for height in heights),
        **tiles,
    )
