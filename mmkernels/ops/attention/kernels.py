"""Tiled attention with a peeled prefix.

A program owns BLOCK_OWN tokens of one head and sweeps over all of its sequence's tokens, BLOCK_SWEPT at a time.
Forward and dQ own queries; dK and dV own keys. So nothing is summed across programs, and results repeat bit for bit.

577 tokens would need a nearly empty tile in both directions. The leading `lead` tokens are peeled instead: a 16-wide
step takes them at the start of each sweep, and one small extra program owns them. The rest is full, unmasked tiles.

In a packed batch, the first jobs are each sequence's first tile, and the others are the later tiles. Where sequences
are short there are hardly any of those, so a program takes one job of each kind, and none is launched for nothing.

A head is held as a tuple of pieces whose widths are powers of two, split at EDGES.
"""

import triton
import triton.language as tl

from mmkernels.ops import tiles

LEAD = tl.constexpr(tiles.LEAD)
LOG2_E = tl.constexpr(1.4426950408889634)
_RUNTIME_SIZES = ["sequences", "heads", "length", "lead", "slots"]


@triton.jit
def _piece(head, start, end, ROWS: tl.constexpr, FIRST: tl.constexpr, LAST: tl.constexpr, HEAD_DIM: tl.constexpr):
    base, stride = head
    rows, dims = tl.arange(0, ROWS)[:, None], FIRST + tl.arange(0, LAST - FIRST)[None, :]
    real = rows < end - start
    if LAST > HEAD_DIM:
        real &= dims < HEAD_DIM
    return base + tl.cast(start, tl.int64) * stride + (rows * stride + dims), real


@triton.jit
def _load(head, start, end, ROWS: tl.constexpr, PARTIAL: tl.constexpr, HEAD_DIM: tl.constexpr, EDGES: tl.constexpr):
    pieces = ()
    for i in tl.static_range(len(EDGES) - 1):
        if PARTIAL or EDGES[i + 1] > HEAD_DIM:
            pointers, real = _piece(head, start, end, ROWS, EDGES[i], EDGES[i + 1], HEAD_DIM)
            pieces = pieces + (tl.load(pointers, real, 0.0),)
        else:
            pieces = pieces + (tl.load(_piece(head, start, end, ROWS, EDGES[i], EDGES[i + 1], HEAD_DIM)[0]),)
    return pieces


@triton.jit
def _store(head, start, end, pieces, HEAD_DIM: tl.constexpr, EDGES: tl.constexpr):
    for i in tl.static_range(len(EDGES) - 1):
        pointers, real = _piece(head, start, end, pieces[i].shape[0], EDGES[i], EDGES[i + 1], HEAD_DIM)
        tl.store(pointers, pieces[i], real)


@triton.jit
def _zeros(ROWS: tl.constexpr, EDGES: tl.constexpr):
    pieces = ()
    for i in tl.static_range(len(EDGES) - 1):
        pieces = pieces + (tl.zeros((ROWS, EDGES[i + 1] - EDGES[i]), tl.float32),)
    return pieces


@triton.jit
def _scaled(pieces, factor):
    scaled = ()
    for i in tl.static_range(len(pieces)):
        scaled = scaled + (pieces[i] * factor,)
    return scaled


@triton.jit
def _inner(own, swept, PRECISION: tl.constexpr):
    """own @ swept.T"""
    total = tl.dot(own[0], tl.trans(swept[0]), input_precision=PRECISION)
    for i in tl.static_range(1, len(own)):
        total = tl.dot(own[i], tl.trans(swept[i]), total, input_precision=PRECISION)
    return total


@triton.jit
def _add_product(totals, weights, swept, PRECISION: tl.constexpr):
    """totals + weights @ swept"""
    weights = weights.to(swept[0].dtype)
    sums = ()
    for i in tl.static_range(len(totals)):
        sums = sums + (tl.dot(weights, swept[i], totals[i], input_precision=PRECISION),)
    return sums


@triton.jit
def _row_values(values, start, end, ROWS: tl.constexpr):
    rows = start + tl.arange(0, ROWS)
    return tl.load(values + rows, rows < end, 0)


@triton.jit
def _hide_keys(scores, key_mask, start, end, PARTIAL: tl.constexpr):
    COUNT: tl.constexpr = scores.shape[1]
    if key_mask is not None:
        scores = tl.where(_row_values(key_mask, start, end, COUNT)[None, :] != 0, scores, float("-inf"))
    elif PARTIAL:
        scores = tl.where(tl.arange(0, COUNT)[None, :] < end - start, scores, float("-inf"))
    return scores


@triton.jit
def _sweep(
    STEP: tl.constexpr, state, fixed, key_mask, span,
    HEAD_DIM: tl.constexpr, EDGES: tl.constexpr, PEELED: tl.constexpr, RAGGED: tl.constexpr,
    BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Folds STEP over a sequence: the peeled lead, a partial tile, and the full tiles.

    The partial tile comes before the loop. After it, ptxas serialises every wgmma in the kernel (warning C7515).
    """
    body, end = span
    if PEELED:
        state = STEP(state, fixed, key_mask, 0, body, LEAD, True, HEAD_DIM, EDGES, PRECISION)
    last = end
    if RAGGED:
        last = body + (end - body - 1) // BLOCK * BLOCK
        state = STEP(state, fixed, key_mask, last, end, BLOCK, True, HEAD_DIM, EDGES, PRECISION)
    for start in range(body, last, BLOCK):
        state = STEP(state, fixed, key_mask, start, end, BLOCK, False, HEAD_DIM, EDGES, PRECISION)
    return state


@triton.jit
def _add_scores(state, scores, values, rate, PRECISION: tl.constexpr):
    """One step of the online softmax."""
    out, largest, total = state
    peak = tl.maximum(largest, tl.max(scores, 1))
    # Subtracting before scaling keeps the largest weight exactly 1, however large the logits are.
    weights = tl.math.exp2((scores - peak[:, None]) * rate)
    decay = tl.math.exp2((largest - peak) * rate)
    out = _add_product(_scaled(out, decay[:, None]), weights, values, PRECISION)
    return out, peak, total * decay + tl.sum(weights, 1)


@triton.jit
def _forward_step(
    state, fixed, key_mask, start, end,
    ROWS: tl.constexpr, PARTIAL: tl.constexpr, HEAD_DIM: tl.constexpr, EDGES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    queries, k, v, rate = fixed
    scores = _inner(queries, _load(k, start, end, ROWS, PARTIAL, HEAD_DIM, EDGES), PRECISION)
    scores = _hide_keys(scores, key_mask, start, end, PARTIAL)
    return _add_scores(state, scores, _load(v, start, end, ROWS, PARTIAL, HEAD_DIM, EDGES), rate, PRECISION)


@triton.jit
def _forward(
    heads, row_values, key_mask, start, end, span, scale,
    ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, EDGES: tl.constexpr, PEELED: tl.constexpr, RAGGED: tl.constexpr,
    BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    q, k, v, target = heads
    fixed = (_load(q, start, end, ROWS, True, HEAD_DIM, EDGES), k, v, scale * LOG2_E)
    state = (_zeros(ROWS, EDGES), tl.full((ROWS,), -3.4e38, tl.float32), tl.zeros((ROWS,), tl.float32))
    out, largest, total = _sweep(
        _forward_step, state, fixed, key_mask, span, HEAD_DIM, EDGES, PEELED, RAGGED, BLOCK, PRECISION
    )
    largest, total = tl.where(total == 0, 0.0, largest), tl.where(total == 0, 1.0, total)  # a row with no keys
    _store(target, start, end, _scaled(out, (1.0 / total)[:, None]), HEAD_DIM, EDGES)
    rows = start + tl.arange(0, ROWS)
    tl.store(row_values[0] + rows, largest, rows < end)
    tl.store(row_values[1] + rows, tl.math.log2(total), rows < end)


@triton.jit
def _grad_q_step(
    grad_q, fixed, key_mask, start, end,
    ROWS: tl.constexpr, PARTIAL: tl.constexpr, HEAD_DIM: tl.constexpr, EDGES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    queries, grads, k, v, largest, log_total, delta, rate = fixed
    keys = _load(k, start, end, ROWS, PARTIAL, HEAD_DIM, EDGES)
    scores = _hide_keys(_inner(queries, keys, PRECISION), key_mask, start, end, PARTIAL)
    weights = tl.math.exp2((scores - largest) * rate - log_total)
    grad_weights = _inner(grads, _load(v, start, end, ROWS, PARTIAL, HEAD_DIM, EDGES), PRECISION)
    return _add_product(grad_q, weights * (grad_weights - delta), keys, PRECISION)


@triton.jit
def _grad_q(
    heads, row_values, key_mask, start, end, span, scale,
    ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, EDGES: tl.constexpr, PEELED: tl.constexpr, RAGGED: tl.constexpr,
    BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    q, k, v, grad, out, target = heads
    grads, outs = (
        _load(grad, start, end, ROWS, True, HEAD_DIM, EDGES),
        _load(out, start, end, ROWS, True, HEAD_DIM, EDGES),
    )
    delta = tl.zeros((ROWS,), tl.float32)
    for i in tl.static_range(len(EDGES) - 1):
        delta += tl.sum(grads[i].to(tl.float32) * outs[i].to(tl.float32), 1)
    rows = start + tl.arange(0, ROWS)
    tl.store(row_values[2] + rows, delta, rows < end)
    fixed = (
        _load(q, start, end, ROWS, True, HEAD_DIM, EDGES), grads, k, v,
        _row_values(row_values[0], start, end, ROWS)[:, None], _row_values(row_values[1], start, end, ROWS)[:, None],
        delta[:, None], scale * LOG2_E,
    )  # fmt: skip
    total = _sweep(
        _grad_q_step, _zeros(ROWS, EDGES), fixed, key_mask, span, HEAD_DIM, EDGES, PEELED, RAGGED, BLOCK, PRECISION
    )
    _store(target, start, end, _scaled(total, scale), HEAD_DIM, EDGES)


@triton.jit
def _grad_kv_step(
    state, fixed, visible, start, end,
    ROWS: tl.constexpr, PARTIAL: tl.constexpr, HEAD_DIM: tl.constexpr, EDGES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Works on transposed scores. Queries past the end load as zeros and so add nothing."""
    grad_k, grad_v = state
    keys, values, q, grad, row_values, rate = fixed
    queries = _load(q, start, end, ROWS, PARTIAL, HEAD_DIM, EDGES)
    grads = _load(grad, start, end, ROWS, PARTIAL, HEAD_DIM, EDGES)
    scores = _inner(keys, queries, PRECISION) - _row_values(row_values[0], start, end, ROWS)[None, :]
    weights = tl.math.exp2(scores * rate - _row_values(row_values[1], start, end, ROWS)[None, :])
    if visible is not None:
        weights = tl.where(visible, weights, 0.0)
    grad_v = _add_product(grad_v, weights, grads, PRECISION)
    grad_weights = _inner(values, grads, PRECISION) - _row_values(row_values[2], start, end, ROWS)[None, :]
    return _add_product(grad_k, weights * grad_weights, queries, PRECISION), grad_v


@triton.jit
def _grad_kv(
    heads, row_values, key_mask, start, end, span, scale,
    ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, EDGES: tl.constexpr, PEELED: tl.constexpr, RAGGED: tl.constexpr,
    BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    q, k, v, grad, target_k, target_v = heads
    keys, values = _load(k, start, end, ROWS, True, HEAD_DIM, EDGES), _load(v, start, end, ROWS, True, HEAD_DIM, EDGES)
    visible = None
    if key_mask is not None:
        visible = _row_values(key_mask, start, end, ROWS)[:, None] != 0
    state, fixed = (_zeros(ROWS, EDGES), _zeros(ROWS, EDGES)), (keys, values, q, grad, row_values, scale * LOG2_E)
    grad_k, grad_v = _sweep(
        _grad_kv_step, state, fixed, visible, span, HEAD_DIM, EDGES, PEELED, RAGGED, BLOCK, PRECISION
    )
    _store(target_k, start, end, _scaled(grad_k, scale), HEAD_DIM, EDGES)
    _store(target_v, start, end, grad_v, HEAD_DIM, EDGES)


@triton.jit
def _packed_tile(cu_seqlens, sequences, length, job, BLOCK: tl.constexpr):
    """The bounds of a job's sequence and the start of its tile, which is the sequence's end if it has none.

    In each stretch of BLOCK tokens at most one later tile starts, and its sequence holds the stretch's first token.
    """
    is_first, stretch = job < sequences, (job - sequences + 1) * BLOCK
    low, high = tl.where(is_first, job, 0), tl.where(is_first, job + 1, sequences)
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(cu_seqlens + middle) <= stretch
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    first = tl.minimum(tl.maximum(tl.load(cu_seqlens + low), 0), length)
    end = tl.minimum(tl.load(cu_seqlens + high), length)
    later = first + tl.cdiv(stretch - first, BLOCK) * BLOCK
    return first, end, tl.where(is_first, first, tl.where(later > first, later, end))


@triton.jit(do_not_specialize=["sequences", "length"], debug=True)  # without debug, Triton drops the assertion
def check_bounds(cu_seqlens, sequences, length, BLOCK: tl.constexpr):
    """A kernel of its own, since ptxas serialises the wgmmas of one that can call the assertion handler."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    bound = tl.load(cu_seqlens + index, index <= sequences, 0)
    rises = (index >= sequences) | (bound <= tl.load(cu_seqlens + index + 1, index < sequences, 0))
    valid = rises & ((index != 0) | (bound == 0)) & ((index != sequences) | (bound == length))
    tl.device_assert(valid, "cu_seqlens must start at 0, never decrease, and end at the token count")


@triton.jit
def _own_heads(tensors, strides, index, heads):
    """The start and the token stride of head number `index` in each tensor."""
    batch, head = (index // heads).to(tl.int64), (index % heads).to(tl.int64)
    found = ()
    for i in tl.static_range(len(tensors)):
        # Strides are multiples of 8. Spelling that out keeps the loads wide and pipelined at head sizes such as 72.
        offset = (batch * strides[i][0] + head * strides[i][1]) // 8 * 8
        found = found + ((tensors[i] + offset, strides[i][2] // 8 * 8),)
    return found


@triton.jit
def _run(
    JOB: tl.constexpr, tensors, strides, row_values, key_mask, cu_seqlens, sequences, heads, length, lead, slots, scale,
    HEAD_DIM: tl.constexpr, EDGES: tl.constexpr, PEELED: tl.constexpr, RAGGED: tl.constexpr, WINDOWS: tl.constexpr,
    BLOCK_OWN: tl.constexpr, BLOCK_SWEPT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Finds this program's head and tokens, and gives them to JOB."""
    index, slot = tl.program_id(0) // slots, tl.program_id(0) % slots
    own_heads, own_values = _own_heads(tensors, strides, index, heads), ()
    for i in tl.static_range(len(row_values)):
        own_values = own_values + (row_values[i] + index.to(tl.int64) * length,)
    if key_mask is not None:
        key_mask += (index // heads).to(tl.int64) * length

    if WINDOWS:
        for job in tl.range(slot, sequences + (length - 1) // BLOCK_OWN, slots, disable_licm=True):
            body, end, start = _packed_tile(cu_seqlens, sequences, length, job, BLOCK_OWN)
            if start < end:
                JOB(
                    own_heads, own_values, key_mask, start, end, (body, end), scale,
                    BLOCK_OWN, HEAD_DIM, EDGES, PEELED, RAGGED, BLOCK_SWEPT, PRECISION,
                )  # fmt: skip
    else:
        body, end, start = lead, length, lead + slot * BLOCK_OWN
        if cu_seqlens is not None:
            body, end, start = _packed_tile(cu_seqlens, sequences, length, slot, BLOCK_OWN)
        if start < end:
            JOB(
                own_heads, own_values, key_mask, start, end, (body, end), scale,
                BLOCK_OWN, HEAD_DIM, EDGES, PEELED, RAGGED, BLOCK_SWEPT, PRECISION,
            )  # fmt: skip
        elif PEELED:
            JOB(
                own_heads, own_values, key_mask, 0, body, (body, end), scale,
                LEAD, HEAD_DIM, EDGES, PEELED, RAGGED, BLOCK_SWEPT, PRECISION,
            )  # fmt: skip


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def attention_forward(
    tensors, strides, row_values, key_mask, cu_seqlens, sequences, heads, length, lead, slots, scale,
    HEAD_DIM: tl.constexpr, EDGES: tl.constexpr, PEELED: tl.constexpr, RAGGED: tl.constexpr, WINDOWS: tl.constexpr,
    BLOCK_OWN: tl.constexpr, BLOCK_SWEPT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    _run(
        _forward, tensors, strides, row_values, key_mask, cu_seqlens, sequences, heads, length, lead, slots, scale,
        HEAD_DIM, EDGES, PEELED, RAGGED, WINDOWS, BLOCK_OWN, BLOCK_SWEPT, PRECISION,
    )  # fmt: skip


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def attention_grad_q(
    tensors, strides, row_values, key_mask, cu_seqlens, sequences, heads, length, lead, slots, scale,
    HEAD_DIM: tl.constexpr, EDGES: tl.constexpr, PEELED: tl.constexpr, RAGGED: tl.constexpr, WINDOWS: tl.constexpr,
    BLOCK_OWN: tl.constexpr, BLOCK_SWEPT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    _run(
        _grad_q, tensors, strides, row_values, key_mask, cu_seqlens, sequences, heads, length, lead, slots, scale,
        HEAD_DIM, EDGES, PEELED, RAGGED, WINDOWS, BLOCK_OWN, BLOCK_SWEPT, PRECISION,
    )  # fmt: skip


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def attention_grad_kv(
    tensors, strides, row_values, key_mask, cu_seqlens, sequences, heads, length, lead, slots, scale,
    HEAD_DIM: tl.constexpr, EDGES: tl.constexpr, PEELED: tl.constexpr, RAGGED: tl.constexpr, WINDOWS: tl.constexpr,
    BLOCK_OWN: tl.constexpr, BLOCK_SWEPT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    _run(
        _grad_kv, tensors, strides, row_values, key_mask, cu_seqlens, sequences, heads, length, lead, slots, scale,
        HEAD_DIM, EDGES, PEELED, RAGGED, WINDOWS, BLOCK_OWN, BLOCK_SWEPT, PRECISION,
    )  # fmt: skip


@triton.jit
def _describe(head, length, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED: tl.constexpr):
    return tl.make_tensor_descriptor(head[0], [length, HEAD_DIM], [head[1], 1], [ROWS, PADDED])


@triton.jit(do_not_specialize=["heads", "length", "slots"])
def attention_forward_specialized(
    tensors, strides, row_values, heads, length, slots, scale,
    HEAD_DIM: tl.constexpr, PADDED: tl.constexpr, RAGGED: tl.constexpr,
    BLOCK_OWN: tl.constexpr, BLOCK_SWEPT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Forward without a mask, in which some warps only load, by TMA, and the others only compute. Nothing is peeled."""
    index, own = tl.program_id(0) // slots, tl.program_id(0) % slots * BLOCK_OWN
    q, k, v, target = _own_heads(tensors, strides, index, heads)
    keys, values = (
        _describe(k, length, BLOCK_SWEPT, HEAD_DIM, PADDED),
        _describe(v, length, BLOCK_SWEPT, HEAD_DIM, PADDED),
    )
    outputs = _describe(target, length, BLOCK_OWN, HEAD_DIM, PADDED)
    queries = _describe(q, length, BLOCK_OWN, HEAD_DIM, PADDED).load([own, 0])
    largest, total = tl.full((BLOCK_OWN,), -3.4e38, tl.float32), tl.zeros((BLOCK_OWN,), tl.float32)
    state = ((tl.zeros((BLOCK_OWN, PADDED), tl.float32),), largest, total)
    for start in tl.range(0, length, BLOCK_SWEPT, warp_specialize=True):
        scores = _hide_keys(tl.dot(queries, keys.load([start, 0]).T), None, start, length, RAGGED)
        state = _add_scores(state, scores, (values.load([start, 0]),), scale * LOG2_E, PRECISION)
    out, largest, total = state
    outputs.store([own, 0], (out[0] / total[:, None]).to(queries.dtype))
    rows = own + tl.arange(0, BLOCK_OWN)
    at = index.to(tl.int64) * length + rows
    tl.store(row_values[0] + at, largest, rows < length)
    tl.store(row_values[1] + at, tl.math.log2(total), rows < length)
