"""A program takes a few rows of a strip of columns.

Every kind is x * gate(x). With `grad`, the kernel gives grad * the derivative instead.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def activate(
    x, bias, grad, out, count, KIND: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    STRIPS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    rows = tl.program_id(0) // STRIPS * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(0) % STRIPS * COLS + tl.arange(0, COLS)[None, :]
    at, real = rows.to(tl.int64) * WIDTH + cols, (rows < count) & (cols < WIDTH)
    values = tl.load(x + at, real, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + cols, cols < WIDTH, 0.0).to(tl.float32)
    square = values * values
    if KIND == "gelu":
        gate = 0.5 + 0.5 * tl.math.erf(values * 0.7071067812)
        slope = tl.exp(-0.5 * square) * 0.3989422804
    else:
        LINEAR: tl.constexpr = 1.5957691216 if KIND == "gelu_tanh" else 1.702
        CUBIC: tl.constexpr = 0.0713548163 if KIND == "gelu_tanh" else 0.0
        small = tl.exp(-tl.abs(values) * (LINEAR + CUBIC * square))  # this form of the sigmoid never cancels
        large = 1.0 / (1.0 + small)
        gate = tl.where(values < 0, small * large, large)
        slope = small * large * large * (LINEAR + 3 * CUBIC * square)
    if grad is None:
        tl.store(out + at, values * gate, real)
    else:
        tl.store(out + at, tl.load(grad + at, real, 0.0).to(tl.float32) * (gate + values * slope), real)
