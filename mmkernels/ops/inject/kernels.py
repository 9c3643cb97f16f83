"""A forward program assembles and norms one token. A backward program takes one token position through every view,
so its sums over views need no atomics."""

import triton
import triton.language as tl

from mmkernels.ops.add_norm.kernels import standardize, standardize_backward


@triton.jit
def _assemble(
    view, token, patches, patch_strides, prefix, prefix_strides, prefix_rows, position, view_index, registers,
    PREFIX: tl.constexpr, REGISTERS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    cols = tl.arange(0, BLOCK)
    row = view
    if view_index is not None:
        row = tl.minimum(tl.maximum(tl.load(view_index + view), 0), prefix_rows - 1)
    is_prefix, is_patch = token < PREFIX, token >= PREFIX + REGISTERS
    source = patches + view * patch_strides[0] + (token - PREFIX - REGISTERS) * patch_strides[1]
    if PREFIX > 0:
        source = tl.where(is_prefix, prefix + row * prefix_strides[0] + token * prefix_strides[1], source)
    if REGISTERS > 0:
        source = tl.where(is_prefix | is_patch, source, registers + (token - PREFIX) * CHANNELS)
    place = position + tl.where(is_prefix, token, token - REGISTERS) * CHANNELS
    values = tl.load(source + cols, cols < CHANNELS, 0.0).to(tl.float32)
    return values + tl.load(place + cols, (cols < CHANNELS) & (is_prefix | is_patch), 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["prefix_rows", "length"])
def inject_forward(
    patches, patch_strides, prefix, prefix_strides, prefix_rows, position, view_index, registers, weight, length,
    bias, eps, tokens,
    PREFIX: tl.constexpr, REGISTERS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    view, token = (tl.program_id(0) // length).to(tl.int64), (tl.program_id(0) % length).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    real = cols < CHANNELS
    values = _assemble(
        view, token, patches, patch_strides, prefix, prefix_strides, prefix_rows, position, view_index, registers,
        PREFIX, REGISTERS, CHANNELS, BLOCK,
    )  # fmt: skip
    if weight is not None:
        values, _ = standardize(values, real, eps, CHANNELS)
        values *= tl.load(weight + cols, real, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + cols, real, 0.0).to(tl.float32)
    tl.store(tokens + (view * length + token) * CHANNELS + cols, values, real)


@triton.jit(do_not_specialize=["prefix_rows", "length", "views"])
def inject_backward(
    patches, patch_strides, prefix, prefix_strides, prefix_rows, position, view_index, registers, weight, length,
    grad, grad_strides, views, eps, grad_patches, grad_prefix, sums,
    PREFIX: tl.constexpr, REGISTERS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    LEAD: tl.constexpr = PREFIX + REGISTERS
    token = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    real = cols < CHANNELS
    total = tl.zeros((BLOCK,), tl.float32)
    grad_weight, grad_bias = total, total
    gain = tl.load(weight + cols, real, 0.0).to(tl.float32)
    for index in range(views):
        view = tl.cast(index, tl.int64)
        flow = tl.load(grad + view * grad_strides[0] + token * grad_strides[1] + cols, real, 0.0).to(tl.float32)
        values = _assemble(
            view, token, patches, patch_strides, prefix, prefix_strides, prefix_rows, position, view_index,
            registers, PREFIX, REGISTERS, CHANNELS, BLOCK,
        )  # fmt: skip
        normed, scale = standardize(values, real, eps, CHANNELS)
        grad_weight += flow * normed
        grad_bias += flow
        flow = standardize_backward(flow * gain, normed, scale, CHANNELS)
        total += flow
        tl.store(grad_prefix + (view * PREFIX + token) * CHANNELS + cols, flow, real & (token < PREFIX))
        tl.store(grad_patches + (view * (length - LEAD) + token - LEAD) * CHANNELS + cols, flow, real & (token >= LEAD))
    tl.store(sums + token * CHANNELS + cols, total, real)
    tl.store(sums + (token + length) * CHANNELS + cols, grad_weight, real)
    tl.store(sums + (token + length + length) * CHANNELS + cols, grad_bias, real)
