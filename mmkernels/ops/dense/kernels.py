"""Three linear layers on one input, with every tile moved by TMA.

The programs are shared out among q, k and v; program i works for the last projection with first_programs[.] <= i. So
each makes its three descriptors once, and then walks its projection's tiles. That loop is either flattened, so that
a tile's first loads overlap the last one's store, or split into warps that load and warps that multiply.
"""

import triton
import triton.language as tl

from mmkernels.ops.routed.kernels import pick, tile_position


@triton.jit(do_not_specialize=["tokens", "first_k", "first_v"])
def dense_forward(
    x, x_stride, tokens, weights, biases, outputs, first_k, first_v,
    HAS_BIAS: tl.constexpr, DEPTH: tl.constexpr, WIDTHS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, WARP_SPECIALIZE: tl.constexpr,
):  # fmt: skip
    """Bit i of HAS_BIAS says whether biases[i] is real."""
    program = tl.program_id(0)
    projection = (program >= first_k).to(tl.int32) + (program >= first_v).to(tl.int32)
    first, end = pick((0, first_k, first_v), projection), pick((first_k, first_v, tl.num_programs(0)), projection)
    width, bias = pick(WIDTHS, projection), pick(biases, projection)
    biased_width = tl.where((tl.full((), HAS_BIAS, tl.int32) >> projection & 1) == 1, width, 0)

    rows = tl.make_tensor_descriptor(x, [tokens, DEPTH], [x_stride, 1], [BLOCK_M, BLOCK_K])
    weight = tl.make_tensor_descriptor(pick(weights, projection), [width, DEPTH], [DEPTH, 1], [BLOCK_N, BLOCK_K])
    out = tl.make_tensor_descriptor(pick(outputs, projection), [tokens, width], [width, 1], [BLOCK_M, BLOCK_N])
    row_tiles, col_tiles = tl.cdiv(tokens, BLOCK_M), tl.cdiv(width, BLOCK_N)
    for tile in tl.range(
        program - first,
        row_tiles * col_tiles,
        end - first,
        flatten=not WARP_SPECIALIZE,
        warp_specialize=WARP_SPECIALIZE,
    ):
        row_tile, col_tile = tile_position(tile, row_tiles, col_tiles)
        row, col = row_tile * BLOCK_M, col_tile * BLOCK_N
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, DEPTH, BLOCK_K):
            total = tl.dot(rows.load([row, start]), weight.load([col, start]).T, total)
        if HAS_BIAS != 0:
            cols = col + tl.arange(0, BLOCK_N)
            total += tl.load(bias + cols, cols < biased_width, 0.0).to(tl.float32)[None, :]
        out.store([row, col], total.to(out.dtype))
