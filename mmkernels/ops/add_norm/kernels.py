"""A forward program takes one row. A backward program takes a group of rows and keeps its own sums for the weight and
the bias, which a second kernel adds up, so there are no atomics. The add is optional, and without CENTERS the norm is
RMSNorm. Each tensor may have its own dtype."""

import triton
import triton.language as tl


@triton.jit
def standardize(values, real, eps, CHANNELS: tl.constexpr, CENTERS: tl.constexpr = True):
    """The row with mean 0 and variance 1, and 1 / its standard deviation. Spare lanes come and go as zero."""
    centered = tl.where(real, values - tl.sum(values) / CHANNELS, 0.0) if CENTERS else values
    scale = 1.0 / tl.sqrt(tl.sum(centered * centered) / CHANNELS + eps)
    return centered * scale, scale


@triton.jit
def standardize_backward(grad, normed, scale, CHANNELS: tl.constexpr, CENTERS: tl.constexpr = True):
    centered = grad - tl.sum(grad) / CHANNELS if CENTERS else grad
    return (centered - normed * (tl.sum(grad * normed) / CHANNELS)) * scale


@triton.jit
def add_norm_forward(
    x, update, weight, bias, eps, total, normed, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, CENTERS: tl.constexpr
):
    cols = tl.arange(0, BLOCK)
    real, at = cols < CHANNELS, tl.program_id(0).to(tl.int64) * CHANNELS + cols
    stored = tl.load(x + at, real, 0.0)
    if update is not None:
        stored = (stored.to(tl.float32) + tl.load(update + at, real, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, stored, real)
    values, _ = standardize(stored.to(tl.float32), real, eps, CHANNELS, CENTERS)
    if not CENTERS:  # Llama's RMSNorm rounds here
        values = values.to(x.dtype.element_ty).to(tl.float32)
    values *= tl.load(weight + cols, real, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + cols, real, 0.0).to(tl.float32)
    tl.store(normed + at, values, real)


@triton.jit(do_not_specialize=["rows"])
def add_norm_backward(
    grad_total,
    grad_normed,
    total,
    weight,
    eps,
    grad,
    sums,
    rows,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    CENTERS: tl.constexpr,
):
    cols = tl.arange(0, BLOCK)
    real = cols < CHANNELS
    gain = tl.load(weight + cols, real, 0.0).to(tl.float32)
    grad_weight, grad_bias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * CHANNELS + cols
        flow = tl.load(grad_normed + at, real, 0.0).to(tl.float32)
        normed, scale = standardize(tl.load(total + at, real, 0.0).to(tl.float32), real, eps, CHANNELS, CENTERS)
        grad_weight += flow * normed
        grad_bias += flow
        flow = standardize_backward(flow * gain, normed, scale, CHANNELS, CENTERS)
        if grad_total is not None:
            flow += tl.load(grad_total + at, real, 0.0).to(tl.float32)
        tl.store(grad + at, flow, real)
    if sums is not None:
        own = sums + tl.program_id(0).to(tl.int64) * (2 * CHANNELS) + cols
        tl.store(own, grad_weight, real)
        tl.store(own + CHANNELS, grad_bias, real)


@triton.jit(do_not_specialize=["groups"])
def sum_groups(sums, groups, targets, CHANNELS: tl.constexpr, STRIP: tl.constexpr):
    """A program takes a strip of columns of `sums`, [groups, 2, CHANNELS], for each of the one or two targets."""
    STEP: tl.constexpr = 256
    cols = tl.program_id(0) * STRIP + tl.arange(0, STRIP)
    for i in tl.static_range(len(targets)):
        total = tl.zeros((STEP, STRIP), tl.float32)
        for first in range(0, groups, STEP):
            rows = first + tl.arange(0, STEP)[:, None]
            real = (rows < groups) & (cols[None, :] < CHANNELS)
            total += tl.load(sums + (rows.to(tl.int64) * 2 + i) * CHANNELS + cols[None, :], real, 0.0)
        tl.store(targets[i] + cols, tl.sum(total, 0), cols < CHANNELS)
