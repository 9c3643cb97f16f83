from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.rope.gpu import apply_rope
from mmkernels.ops.routed import kernels
from mmkernels.ops.routed.arguments import Projection, split_qkv
from mmkernels.runtime import gpu

_MAX_FUSED_HEAD = 256  # a tile must hold a whole head to rotate it


def route(visual_mask: Tensor, order: Tensor, text_count: Tensor) -> None:
    mask = visual_mask.contiguous().view(torch.uint8)
    gpu.launch(kernels.route, 1, mask, mask, mask.numel(), order, text_count, BLOCK=4096, num_warps=8)


def _tiles(kernel: str, tokens: Tensor) -> dict[str, Any]:
    return gpu.tiles(kernel, tokens, gpu.rows_class(tokens))


def _plan(tokens: Tensor, order: Tensor | None, text_count: Tensor | None) -> tuple[Any, ...]:
    return None if order is None else order.contiguous(), text_count, tokens.shape[0] * tokens.shape[1]


def _fits_tma(matrices: Sequence[Tensor], depths: Sequence[int], block_k: int) -> bool:
    aligned = all(m.data_ptr() % 16 == 0 and m.stride(0) % 8 == 0 and m.stride(0) >= m.shape[1] for m in matrices)
    return aligned and all(depth % block_k == 0 for depth in depths)


def _launch_product(kernel: Any, tokens: Tensor, col_tiles: int, *args: Any, **options: Any) -> None:
    # Each expert starts a tile of its own, which takes at most one more row of tiles than a dense product.
    tiles = (gpu.ceil_div(tokens.shape[0] * tokens.shape[1], options["BLOCK_M"]) + 1) * col_tiles
    if options["TMA"]:
        gpu.launch_with_descriptors(kernel, min(tiles, gpu.multiprocessors(tokens.device)), tokens, *args, **options)
    else:
        gpu.launch(kernel, tiles, tokens, *args, **options)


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
) -> None:
    tiles = _tiles("routed_forward", x)
    rows, widths = gpu.dense_rows(x.flatten(0, 1)), tuple(output.shape[2] for output in outputs)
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
    biases = [bias for projection in projections for bias in projection[2:]]
    wants_tma = tiles.get("TMA", False) and head_dim == padded_head
    tiles["TMA"] = wants_tma and _fits_tma((rows, *weights), x.shape[2:], tiles["BLOCK_K"])
    _launch_product(
        kernels.routed_forward,
        x,
        first_tiles[-1],
        *(rows, rows.stride(0), *_plan(x, order, text_count), weights),
        tuple(weight if bias is None else bias.contiguous() for weight, bias in zip(weights, biases, strict=True)),
        *(tuple(outputs), *angles),
        HAS_BIAS=sum(1 << i for i, bias in enumerate(biases) if bias is not None),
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
    tiles, width = _tiles("routed_input_grad", grad_x), grad_x.shape[2]
    flat, depths = gpu.contiguous(*[grad.flatten(0, 1) for grad in grads]), tuple(grad.shape[2] for grad in grads)
    texts, visuals = gpu.contiguous(*text_weights), gpu.contiguous(*visual_weights)
    tiles["TMA"] = (
        tiles.get("TMA", False) and _fits_tma((*flat, *texts, *visuals), depths, tiles["BLOCK_K"]) and width % 8 == 0
    )
    _launch_product(
        kernels.routed_input_grad,
        grad_x,
        gpu.ceil_div(width, tiles["BLOCK_N"]),
        *(flat, *_plan(grad_x, order, text_count), texts, visuals, grad_x),
        DEPTHS=depths,
        WIDTH=width,
        **tiles,
    )


def routed_weight_grad(
    grads: list[Tensor], x: Tensor, order: Tensor, text_count: Tensor, visual: bool, *outputs: Tensor
) -> None:
    tiles, rows = _tiles("routed_weight_grad", x), gpu.dense_rows(x.flatten(0, 1))
    heights = tuple(grad.shape[2] for grad in grads)
    first_tiles = _first_tiles(heights, tiles["BLOCK_M"])
    gpu.launch(
        kernels.routed_weight_grad,
        first_tiles[-1] * (gpu.ceil_div(x.shape[2], tiles["BLOCK_N"]) + 1),
        x,
        *(gpu.contiguous(*grads), rows, rows.stride(0), *_plan(x, order, text_count), int(visual)),
        *(outputs[: len(grads)], outputs[len(grads) :]),
        HEIGHTS=heights,
        FIRST_TILES=first_tiles,
        WIDTH=x.shape[2],
        **tiles,
    )
