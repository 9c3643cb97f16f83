"""A program rotates a group of one token's heads, so the token's angles are read once for all of them."""

import triton
import triton.language as tl


@triton.jit
def rotate_half(own, other, cos, sin, at, mask, sin_offset, SIGN: tl.constexpr):
    """One half of a rotated head: own * cos[at] + SIGN * other * sin[at + sin_offset]."""
    cosine = tl.load(cos + at, mask, 0.0).to(tl.float32)
    sine = tl.load(sin + at + sin_offset, mask, 0.0).to(tl.float32)
    return own * cosine + other * (sine * SIGN)


@triton.jit(do_not_specialize=["angle_rows"])
def apply_rope(
    x, x_stride, cos, sin, angle_rows, rotated,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = HEAD_DIM // 2
    GROUPS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    SWAP: tl.constexpr = HALF if TRANSPOSED else 0  # the transpose takes the other half's sine
    SIGN: tl.constexpr = 1.0 if TRANSPOSED else -1.0
    row = (tl.program_id(0) // GROUPS).to(tl.int64)
    heads = tl.program_id(0) % GROUPS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    cols, real = heads * HEAD_DIM + dims, (heads < HEADS) & (dims < HALF)

    low = tl.load(x + row * x_stride + cols, real, 0.0).to(tl.float32)
    high = tl.load(x + row * x_stride + cols + HALF, real, 0.0).to(tl.float32)
    at = row % angle_rows * HEAD_DIM + dims
    target = rotated + row * (HEADS * HEAD_DIM) + cols
    tl.store(target, rotate_half(low, high, cos, sin, at, dims < HALF, SWAP, SIGN), real)
    tl.store(target + HALF, rotate_half(high, low, cos, sin, at + HALF, dims < HALF, -SWAP, -SIGN), real)
