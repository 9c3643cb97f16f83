"""The dense projections, on the kernel and on the library."""

import pytest
import torch
import torch.nn.functional as F

import mmkernels
from mmkernels.ops.dense.op import fused_linear, fused_qkv, linear
from mmkernels.runtime import gemm, native
from tests.support.accuracy import LAYOUTS, check_op, relayout
from tests.support.calls import differentiate


def layer(back_end, dtype, rows, depth, width, bias=True):
    x, weight = back_end.randn(*rows, depth, dtype=dtype), back_end.randn(width, depth, dtype=dtype, scale=depth**-0.5)
    return [x, weight, back_end.randn(width, dtype=dtype) if bias else None]


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(gemm, "takes_kernel", lambda *_: True)


@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [
        ((), 70, 9),
        ((1, 1), 300, 203),
        ((2,), 33, 1),
        ((5, 1), 1, 8),
        ((7,), 209, 97),
        ((3, 2, 1, 1, 99), 430, 101),
        ((2, 400), 40, 24),
        ((2, 41), 402, 216),
        ((300,), 530, 410),
        ((53,), 200, 16),
        ((147,), 1200, 24),
    ],
    ids=str,
)
def test_linear(kernel, back_end, dtype, rows, depth, width):
    """One token, a few, a short group and several; sizes that end inside a block; a last panel of one vector."""
    check_op(back_end, fused_linear, F.linear, layer(back_end, dtype, rows, depth, width), ("linear",))


def test_linear_at_any_size_and_thread_count(kernel, back_end, draw, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(draw.choice([1, 3, 7]))
    sizes = (draw.choice([draw.randint(1, 8), draw.randint(9, 700)]),), draw.randint(1, 450), draw.randint(1, 250)
    inputs = [relayout(x, draw.choice(LAYOUTS)) for x in layer(back_end, torch.bfloat16, *sizes)]
    check_op(back_end, fused_linear, F.linear, inputs, ("linear",))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_linear_strides(kernel, back_end, layout):
    inputs = [relayout(x, layout) for x in layer(back_end, torch.float32, (2, 31), 40, 24)]
    grad = back_end.randn(1).expand(2, 31, 24)
    check_op(back_end, fused_linear, F.linear, inputs, ("linear",), [grad])


def test_a_nan_stays_in_its_row_and_column(kernel, back_end):
    for rows in (3, 30):
        x, weight, bias = layer(back_end, torch.float32, (rows,), 21, 13)
        x[-1, -1], weight[-1, 0] = torch.nan, torch.nan
        assert torch.equal(fused_linear(x, weight, bias).isnan(), F.linear(x, weight, bias).isnan())


def test_dense_qkv(kernel, back_end, dtype):
    weights = [back_end.randn(width, 48, dtype=dtype, scale=0.15) for width in (136, 40, 40)]
    biases = [back_end.randn(136, dtype=dtype), None, back_end.randn(40, dtype=dtype)]
    inputs = [back_end.randn(2, 41, 48, dtype=dtype), *[t for pair in zip(weights, biases, strict=True) for t in pair]]
    check_op(back_end, fused_qkv, lambda x, *p: [F.linear(x, *p[i : i + 2]) for i in (0, 2, 4)], inputs, ("dense_qkv",))


@pytest.mark.parametrize("in_fp32", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_linear_on_the_library(back_end, dtype, in_fp32, layout, monkeypatch):
    monkeypatch.setattr(gemm, "takes_kernel", lambda *_: False)
    monkeypatch.setattr(gemm, "NATIVE_DTYPES", {torch.float32} if in_fp32 else {torch.float32, dtype})
    inputs = [relayout(x, layout) for x in layer(back_end, dtype, (2, 60), 72, 80)]
    for function in (linear, fused_linear):
        check_op(back_end, function, F.linear, inputs, ())


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_the_library_route_has_the_same_gradients_when_compiled(compiler, dtype, monkeypatch):
    monkeypatch.setattr(gemm, "takes_kernel", lambda *_: False)
    monkeypatch.setattr(gemm, "NATIVE_DTYPES", {torch.float32})
    torch.compiler.reset()
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((2, 60, 200), (130, 200), (130,))]
    compiled = torch.compile(linear, fullgraph=True, backend=compiler)
    torch.testing.assert_close(differentiate(compiled, inputs), differentiate(linear, inputs), rtol=1e-2, atol=1e-2)


def test_decoding_takes_the_kernel():
    with mmkernels.trace() as ran:
        linear(torch.randn(1, 1, 1024), torch.randn(1024, 1024))
    assert list(ran) == [("linear", f"cpu/{native.instruction_set}")]


def test_what_only_torch_can_multiply_is_left_to_it():
    x, weight = torch.randn(4, 300), torch.randn(300, 300)
    nested = torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)
    torch.testing.assert_close(linear(nested, weight).unbind()[0], F.linear(x, weight), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(linear(x.to_sparse(), weight), F.linear(x.to_sparse(), weight))
    assert linear(x[:0], weight).shape == (0, 300)
