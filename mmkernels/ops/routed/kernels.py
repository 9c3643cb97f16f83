"""Matrix products over tokens sorted by modality.

Rows are gathered in the load and scattered in the store. Tiles are derived from the text count, which stays on the
device, so a tile never mixes experts. Every index read from the plan is bounded before use. Q, K and V share a launch:
their column tiles follow one another, and FIRST_TILES says where each begins.

With TMA, a persistent grid walks the tiles, and each program makes its descriptors once, before the first. The copy
engine fetches the weights, and the rows too where a tile's tokens are one run, as most of an image's are. Hopper's
engine cannot gather, so other tiles keep their pointer loads.

The loop over tiles has one stage. Where the depth is a single step, Triton 3.6 would otherwise fail to pipeline it.
"""

import triton
import triton.language as tl

from mmkernels.ops.rope.kernels import rotate_half

GROUP = tl.constexpr(8)  # row tiles that sweep the columns together, so weights are reused from L2
SET_SIZE = tl.constexpr(64)  # blocks of tokens that the weight gradient sorts at a time, one to a bit


@triton.jit(do_not_specialize=["tokens"])
def route(visual_mask, tokens, order, text_count, BLOCK: tl.constexpr):
    """One program counts the text tokens, then places every token. It runs once per forward pass."""
    texts = tl.zeros((), tl.int32)
    for start in range(0, tokens, BLOCK):
        index = start + tl.arange(0, BLOCK)
        texts += tl.sum((tl.load(visual_mask + index, index < tokens, 1) == 0).to(tl.int32))
    tl.store(text_count, texts)
    placed = tl.zeros((), tl.int32)
    for start in range(0, tokens, BLOCK):
        index = start + tl.arange(0, BLOCK)
        is_text = (tl.load(visual_mask + index, index < tokens, 1) == 0).to(tl.int32)
        texts_before = placed + tl.cumsum(is_text, 0) - is_text
        tl.store(order + tl.where(is_text == 1, texts_before, texts + (index - texts_before)), index, index < tokens)
        placed += tl.sum(is_text)


@triton.jit
def tile_position(tile, row_tiles, col_tiles):
    tile = tl.cast(tile, tl.int32)
    group, inside = tile // (GROUP * col_tiles), tile % (GROUP * col_tiles)
    height = tl.minimum(row_tiles - group * GROUP, GROUP)
    return group * GROUP + inside % height, inside // height


@triton.jit
def _bounded(index, limit):
    return tl.minimum(tl.maximum(index, 0), limit)


@triton.jit
def _load_rows(order, start, end, tokens, COUNT: tl.constexpr):
    """The tokens at places [start, start + COUNT) of the plan. Places from `end` on are marked not real."""
    places = start + tl.arange(0, COUNT)
    if order is None:
        rows = tl.minimum(places, tokens - 1)
    else:
        rows = _bounded(tl.load(order + places, places < end, 0), tokens - 1)
    return rows.to(tl.int64)[:, None], (places < end)[:, None]


@triton.jit
def _count_rows(text_count, tokens, BLOCK_M: tl.constexpr):
    """The number of text tokens, and of rows of tiles. Each expert starts a row of its own."""
    texts = tokens if text_count is None else _bounded(tl.load(text_count), tokens)
    return texts, tl.cdiv(texts, BLOCK_M) + tl.cdiv(tokens - texts, BLOCK_M)


@triton.jit
def _expert_tile(tile, texts, tokens, row_tiles, col_tiles, BLOCK_M: tl.constexpr):
    """A tile's expert, its range of places in the plan, and its column tile."""
    row_tile, col_tile = tile_position(tile, row_tiles, col_tiles)
    text_tiles = tl.cdiv(texts, BLOCK_M)
    visual = row_tile >= text_tiles
    start = tl.where(visual, texts + (row_tile - text_tiles) * BLOCK_M, row_tile * BLOCK_M)
    return visual, start, tl.where(visual, tokens, texts), col_tile


@triton.jit
def pick(options, index):
    choice = options[0]
    for i in tl.static_range(1, len(options)):
        choice = tl.where(index == i, options[i], choice)
    return choice


@triton.jit
def _pick_descriptor(options, index):
    choice = options[0]
    for i in tl.static_range(1, len(options)):
        if index == i:
            choice = options[i]
    return choice


@triton.jit
def _describe(matrix, height, width, stride, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    return tl.make_tensor_descriptor(matrix, [height, width], [stride, 1], [BLOCK_ROWS, BLOCK_COLS])


@triton.jit
def _find_projection(tile, FIRST_TILES: tl.constexpr, SIZES: tl.constexpr):
    """Which of q, k and v a tile belongs to, its index there, and that projection's size."""
    index, inside, size = tl.zeros((), tl.int32), tile, tl.full((), SIZES[0], tl.int32)
    for i in tl.static_range(1, len(SIZES)):
        later = tile >= FIRST_TILES[i]
        index = tl.where(later, i, index)
        inside = tl.where(later, tile - FIRST_TILES[i], inside)
        size = tl.where(later, SIZES[i], size)
    return index, inside, size


@triton.jit
def _accumulate(
    total, rows, weights, weight_step, real_cols,
    DEPTH: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """total += rows[:, k] * weights[k * weight_step, :] over k; `rows` is a column and `weights` a row of pointers."""
    steps = tl.arange(0, BLOCK_K)
    rows += steps[None, :]
    weights += steps[:, None] * weight_step
    for start in range(0, DEPTH, BLOCK_K):
        if DEPTH % BLOCK_K == 0:
            left, right = tl.load(rows), tl.load(weights, real_cols, 0.0)
        else:
            left = tl.load(rows, steps[None, :] < DEPTH - start, 0.0)
            right = tl.load(weights, real_cols & (steps[:, None] < DEPTH - start), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        rows += BLOCK_K
        weights += BLOCK_K * weight_step
    return total


@triton.jit
def _find_run(rows, real_rows):
    """The first of a tile's tokens, and whether the others follow it one by one."""
    steps = tl.arange(0, rows.shape[0])[:, None]
    first = tl.sum(tl.where(steps == 0, rows.to(tl.int32), 0))
    return first, tl.sum((real_rows & (rows.to(tl.int32) != first + steps)).to(tl.int32)) == 0


@triton.jit
def _accumulate_by_tma(
    total, runs, gathered, first_row, is_run, weights, first_col,
    DEPTH: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """As `_accumulate`. Rows come from the descriptor `runs` or from the column of pointers `gathered`."""
    if is_run:
        for start in range(0, DEPTH, BLOCK_K):
            right = weights.load([first_col, start]).T if TRANSPOSED else weights.load([start, first_col])
            total = tl.dot(runs.load([first_row, start]), right, total)
    else:
        pointers = gathered + tl.arange(0, BLOCK_K)[None, :]
        for start in range(0, DEPTH, BLOCK_K):
            right = weights.load([first_col, start]).T if TRANSPOSED else weights.load([start, first_col])
            total = tl.dot(tl.load(pointers + start), right, total)
    return total


@triton.jit
def _store_rotated(
    total, out, real_rows, first_col, width, cos, sin, angle_at, HEAD_DIM: tl.constexpr, PADDED: tl.constexpr
):
    """Halves the tile until it is one head, so that only one head's angles are in registers at a time."""
    ROWS: tl.constexpr = total.shape[0]
    COLS: tl.constexpr = total.shape[1]
    low, high = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, COLS // 2)), (0, 2, 1)))
    if COLS > PADDED:
        _store_rotated(low, out, real_rows, first_col, width, cos, sin, angle_at, HEAD_DIM, PADDED)
        later_col = first_col + COLS // 2 // PADDED * HEAD_DIM
        _store_rotated(high, out, real_rows, later_col, width, cos, sin, angle_at, HEAD_DIM, PADDED)
    else:
        HALF: tl.constexpr = HEAD_DIM // 2
        dims = tl.arange(0, COLS // 2)[None, :]
        real = real_rows & (dims < HALF) & (first_col < width)
        tl.store(out + first_col + dims, rotate_half(low, high, cos, sin, angle_at + dims, real, 0, -1.0), real)
        at = angle_at + HALF + dims
        tl.store(out + first_col + HALF + dims, rotate_half(high, low, cos, sin, at, real, 0, 1.0), real)


@triton.jit(do_not_specialize=["tokens", "angle_rows"])
def routed_forward(
    x, x_stride, order, text_count, tokens, weights, biases, outputs, cos, sin, angle_rows,
    HAS_BIAS: tl.constexpr, DEPTH: tl.constexpr, WIDTHS: tl.constexpr, FIRST_TILES: tl.constexpr,
    HEAD_DIM: tl.constexpr, PADDED_HEAD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Bit i of HAS_BIAS says whether biases[i] is real. Without RoPE a "head" is the whole tile."""
    COL_TILES: tl.constexpr = FIRST_TILES[len(WIDTHS)]
    texts, row_tiles = _count_rows(text_count, tokens, BLOCK_M)
    if TMA:
        runs, described = _describe(x, tokens, DEPTH, x_stride, BLOCK_M, BLOCK_K), ()
        for i in tl.static_range(len(weights)):
            described = described + (_describe(weights[i], WIDTHS[i // 2], DEPTH, DEPTH, BLOCK_N, BLOCK_K),)
    for tile in tl.range(tl.program_id(0), row_tiles * COL_TILES, tl.num_programs(0), num_stages=1, disable_licm=True):
        visual, start, end, col_tile = _expert_tile(tile, texts, tokens, row_tiles, COL_TILES, BLOCK_M)
        projection, col_tile, width = _find_projection(col_tile, FIRST_TILES, WIDTHS)
        expert = 2 * projection + visual.to(tl.int32)
        rows, real_rows = _load_rows(order, start, end, tokens, BLOCK_M)

        first_col = col_tile * (BLOCK_N // PADDED_HEAD * HEAD_DIM)
        lanes = tl.arange(0, BLOCK_N)[None, :]
        if HEAD_DIM == PADDED_HEAD:
            cols = first_col + lanes
            real_cols = cols < width
        else:  # each half of a head is padded to a power of two
            cols = first_col + lanes // (PADDED_HEAD // 2) * (HEAD_DIM // 2) + lanes % (PADDED_HEAD // 2)
            real_cols = (cols < width) & (lanes % (PADDED_HEAD // 2) < HEAD_DIM // 2)

        total, gathered = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), x + rows * x_stride
        if TMA:
            first_row, is_run = _find_run(rows, real_rows)
            weight = _pick_descriptor(described, expert)
            total = _accumulate_by_tma(
                total, runs, gathered, first_row, is_run, weight, first_col, DEPTH, BLOCK_K, True
            )
        else:
            weight = pick(weights, expert) + cols.to(tl.int64) * DEPTH
            total = _accumulate(total, gathered, weight, 1, real_cols, DEPTH, BLOCK_K, PRECISION)
        if HAS_BIAS != 0:
            present = (tl.full((), HAS_BIAS, tl.int32) >> expert & 1) == 1
            total += tl.load(pick(biases, expert) + cols, real_cols & present, 0.0).to(tl.float32)

        out = pick(outputs, projection) + rows * width
        if cos is None or projection == 2:
            tl.store(out + cols, total, real_rows & real_cols)
        else:
            angle_at = (rows.to(tl.int32) % angle_rows).to(tl.int64) * HEAD_DIM
            _store_rotated(total, out, real_rows, first_col, width, cos, sin, angle_at, HEAD_DIM, PADDED_HEAD)


@triton.jit(do_not_specialize=["tokens"])
def routed_input_grad(
    grads, order, text_count, tokens, weights, grad_x,
    DEPTHS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """The forward product with the weights read the other way; q, k and v add into one tile."""
    COL_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    texts, row_tiles = _count_rows(text_count, tokens, BLOCK_M)
    if TMA:
        runs, described = (), ()
        for i in tl.static_range(len(grads)):
            runs = runs + (_describe(grads[i], tokens, DEPTHS[i], DEPTHS[i], BLOCK_M, BLOCK_K),)
        for i in tl.static_range(len(weights)):
            described = described + (_describe(weights[i], DEPTHS[i // 2], WIDTH, WIDTH, BLOCK_K, BLOCK_N),)
    for tile in tl.range(tl.program_id(0), row_tiles * COL_TILES, tl.num_programs(0), num_stages=1, disable_licm=True):
        visual, start, end, col_tile = _expert_tile(tile, texts, tokens, row_tiles, COL_TILES, BLOCK_M)
        rows, real_rows = _load_rows(order, start, end, tokens, BLOCK_M)
        first_row, is_run = _find_run(rows, real_rows)
        cols = col_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for i in tl.static_range(len(DEPTHS)):
            gathered = grads[i] + rows * DEPTHS[i]
            if TMA:
                weight = _pick_descriptor((described[2 * i], described[2 * i + 1]), visual.to(tl.int32))
                total = _accumulate_by_tma(
                    total, runs[i], gathered, first_row, is_run, weight, col_tile * BLOCK_N, DEPTHS[i], BLOCK_K, False
                )
            else:
                weight = tl.where(visual, weights[2 * i + 1], weights[2 * i]) + cols
                total = _accumulate(total, gathered, weight, WIDTH, cols < WIDTH, DEPTHS[i], BLOCK_K, PRECISION)
        tl.store(grad_x + rows * WIDTH + cols, total, real_rows & (cols < WIDTH))


@triton.jit
def _gather(source, rows, real_rows):
    """Rows of a `source`, which is a row of pointers, their mask and a stride. Unsigned, an offset is one product."""
    pointers, real, stride = source
    if real_rows is not None:
        real = real_rows if real is None else real & real_rows
    pointers += rows.to(tl.uint64) * tl.cast(stride, tl.uint32)
    return tl.load(pointers) if real is None else tl.load(pointers, real, 0.0)


@triton.jit
def _block_rows(order, start, tokens, BLOCK_K: tl.constexpr):
    """The tokens at BLOCK_K places of the plan, as a column."""
    rows = tl.load(order + start + tl.arange(0, BLOCK_K)[:, None])
    return tl.minimum(rows.to(tl.uint32), (tokens - 1).to(tl.uint32))


@triton.jit
def _add_block(total, sources, rows, real_rows, PRECISION: tl.constexpr):
    """total += grad[rows].T @ x[rows]"""
    left, right = _gather(sources[0], rows, real_rows), _gather(sources[1], rows, real_rows)
    return tl.dot(left.T, right, total, input_precision=PRECISION)


@triton.jit
def _sort_blocks(order, start, end, BLOCK_K: tl.constexpr):
    """Of the next SET_SIZE whole blocks: those that are one run and the others, each as a count and a set of bits."""
    blocks, steps = tl.arange(0, SET_SIZE), tl.arange(0, BLOCK_K)[None, :]
    real = blocks < (end - start) // BLOCK_K
    firsts = tl.load(order + start + blocks[:, None] * BLOCK_K + steps, real[:, None], 0) - steps
    is_run = real & (tl.min(firsts, 1) == tl.max(firsts, 1))
    is_other, bits = real & ~is_run, tl.full((SET_SIZE,), 1, tl.uint64) << blocks.to(tl.uint64)
    runs = tl.sum(is_run.to(tl.int32)), tl.sum(bits * is_run.to(tl.uint64))
    return runs, (tl.sum(is_other.to(tl.int32)), tl.sum(bits * is_other.to(tl.uint64)))


@triton.jit
def _take_block(bits, start, BLOCK_K: tl.constexpr):
    """The place of a set's first block, or `start` if it has none, and the other blocks."""
    others = bits & (bits - 1)
    exponent = (bits ^ others).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return start + tl.maximum(exponent - 127, 0) * BLOCK_K, others


@triton.jit(do_not_specialize=["tokens", "visual"])
def routed_weight_grad(
    grads, x, x_stride, order, text_count, tokens, visual, grad_weights, grad_biases,
    HEIGHTS: tl.constexpr, FIRST_TILES: tl.constexpr, WIDTH: tl.constexpr, WHOLE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """A program sums one tile of dW over one expert's tokens. With `grad_biases`, one more column of them sums those.

    The partial block of tokens comes first, so where tiles are WHOLE the loops need no masks.
    With TMA, one loop takes the blocks that are
    runs, and a second gathers the others. Each step reads the next one's tokens: were they read in their own step,
    Triton would spend half of the pipeline's stages on them.
    """
    COL_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    row_tile, col_tile = tile_position(
        tl.program_id(0), FIRST_TILES[len(HEIGHTS)], COL_TILES + (grad_biases is not None)
    )
    projection, row_tile, height = _find_projection(row_tile, FIRST_TILES, HEIGHTS)
    texts = _bounded(tl.load(text_count), tokens)
    first, end = tl.where(visual == 1, texts, 0), tl.where(visual == 1, tokens, texts)
    outs, cols = row_tile * BLOCK_M + tl.arange(0, BLOCK_M), col_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    grad = pick(grads, projection)
    real_outs, real_cols = outs[None, :] < height, cols < WIDTH
    sources = (
        (grad + outs[None, :], None if WHOLE else real_outs, height),
        (x + cols, None if WHOLE else real_cols, x_stride),
    )

    if grad_biases is not None and col_tile == COL_TILES:
        sums = tl.zeros((BLOCK_K, BLOCK_M), tl.float32)
        for start in range(first, end, BLOCK_K):
            rows, real_rows = _load_rows(order, start, end, tokens, BLOCK_K)
            sums += _gather(sources[0], rows, real_rows).to(tl.float32)
        tl.store(pick(grad_biases, projection) + outs, tl.sum(sums, 0), outs < height)
    else:
        partial = end - (end - first) % BLOCK_K
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        rows, real_rows = _load_rows(order, partial, end, tokens, BLOCK_K)
        total = _add_block(total, sources, rows, real_rows, PRECISION)
        if TMA:
            left = _describe(grad, tokens, height, height, BLOCK_K, BLOCK_M)
            right = _describe(x, tokens, WIDTH, x_stride, BLOCK_K, BLOCK_N)
            for start in tl.range(first, partial, SET_SIZE * BLOCK_K, disable_licm=True):
                runs, others = _sort_blocks(order, start, partial, BLOCK_K)
                place, blocks = _take_block(runs[1], start, BLOCK_K)
                row = tl.load(order + place)
                for _ in range(runs[0]):
                    total = tl.dot(left.load([row, row_tile * BLOCK_M]).T, right.load([row, col_tile * BLOCK_N]), total)
                    place, blocks = _take_block(blocks, start, BLOCK_K)
                    row = tl.load(order + place)
                place, blocks = _take_block(others[1], start, BLOCK_K)
                block = _block_rows(order, place, tokens, BLOCK_K)
                for _ in range(others[0]):
                    total = _add_block(total, sources, block, None, PRECISION)
                    place, blocks = _take_block(blocks, start, BLOCK_K)
                    block = _block_rows(order, place, tokens, BLOCK_K)
        else:
            for start in range(first, partial, BLOCK_K):
                total = _add_block(total, sources, _block_rows(order, start, tokens, BLOCK_K), None, PRECISION)
        target = pick(grad_weights, projection) + outs.to(tl.int64)[:, None] * WIDTH + cols
        tl.store(target, total, (outs[:, None] < height) & real_cols)
