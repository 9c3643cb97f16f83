"""A program takes a few rows of a strip of columns.

Every kind is x * gate(x), times `up` if there is one. With `grad`, the kernel gives the gradients of x and up instead.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def activate(
    x, bias, up, grad, out, grad_up, count,
    KIND: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    STRIPS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    rows = tl.program_id(0) // STRIPS * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(0) % STRIPS * COLS + tl.arange(0, COLS)[None, :]
    at, real = rows.to(tl.int64) * WIDTH + cols, (rows < count) & (cols < WIDTH)
    values = tl.load(x + at, real, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + cols, cols < WIDTH, 0.0).to(x.dtype.element_ty).to(tl.float32)
    square = values * values
    if KIND == "gelu":
        gate = 0.5 + 0.5 * tl.math.erf(values * 0.7071067812)
        slope = tl.exp(-0.5 * square) * 0.3989422804
    else:
        LINEAR: tl.constexpr = 1.5957691216 if KIND == "gelu_tanh" else 1.702 if KIND == "quick_gelu" else 1.0
        CUBIC: tl.constexpr = 0.0713548163 if KIND == "gelu_tanh" else 0.0
        small = tl.exp(-tl.abs(values) * (LINEAR + CUBIC * square))  # this form of the sigmoid never cancels
        large = 1.0 / (1.0 + small)
        gate = tl.where(values < 0, small * large, large)
        slope = small * large * large * (LINEAR + 3 * CUBIC * square)
    result = values * gate
    if grad is not None:
        flow = tl.load(grad + at, real, 0.0).to(tl.float32)
        if up is not None:
            tl.store(grad_up + at, flow * result, real)
        result = flow * (gate + values * slope)
    elif up is not None:  # rounded as two separate ops do
        result = result.to(out.dtype.element_ty).to(tl.float32)
    if up is not None:
        result *= tl.load(up + at, real, 0.0).to(tl.float32)
    tl.store(out + at, result, real)
