"""The ops around attention in a tower layer: residual + norm, bias + activation, and the dense projections."""

import pytest
import torch
import torch.nn.functional as F

import mmkernels
from mmkernels.ops.dense.op import fused_qkv, linear
from mmkernels.runtime import gemm
from tests.support.accuracy import LAYOUTS, check_op, relayout

NORM_OPS = ("add_layer_norm", "add_layer_norm_backward")
ACTIVATION_OPS = ("bias_activation", "bias_activation_backward")
ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def add_norm_oracle(x, update, weight, bias):
    return x + update, F.layer_norm(x + update, weight.shape, weight, bias)


@pytest.mark.parametrize(("shape", "bias"), [((2, 37, 384), True), ((5, 43), False), ((0, 3, 8), True)])
def test_add_layer_norm(back_end, dtype, shape, bias):
    inputs = [back_end.randn(*size, dtype=dtype) for size in (shape, shape, shape[-1:], shape[-1:])]
    ops = NORM_OPS if shape[0] else ()
    check_op(back_end, mmkernels.add_layer_norm, add_norm_oracle, [*inputs[:3], inputs[3] if bias else None], ops)


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize(("shape", "bias"), [((2, 19, 536), True), ((70, 43), False)])
def test_bias_activation(back_end, dtype, kind, shape, bias):
    inputs = back_end.randn(*shape, dtype=dtype, scale=3), back_end.randn(shape[-1], dtype=dtype) if bias else None
    check_op(
        back_end,
        lambda x, bias: mmkernels.bias_activation(x, bias, kind),
        lambda x, bias: ACTIVATIONS[kind](x if bias is None else x + bias),
        inputs,
        ACTIVATION_OPS,
    )


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activation_far_from_zero(back_end, kind):
    x = torch.tensor([-1e12, -1e4, -90, 0, 90, 1e4, 1e12], device=back_end.device, requires_grad=True)
    out = mmkernels.bias_activation(x, None, kind)
    out.sum().backward()
    torch.testing.assert_close(out, x.relu())
    torch.testing.assert_close(x.grad, (x.sign() + 1) / 2)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(back_end, layout):
    x, update, grad, weight, bias = (
        relayout(back_end.randn(*shape, dtype=torch.bfloat16), layout) for shape in [(2, 9, 40)] * 3 + [(40,)] * 2
    )
    check_op(back_end, mmkernels.add_layer_norm, add_norm_oracle, (x, update, weight, bias), NORM_OPS, [grad, grad])
    fused, oracle = (lambda x, b: mmkernels.bias_activation(x, b, "gelu")), (lambda x, b: F.gelu(x + b))
    check_op(back_end, fused, oracle, (x, bias), ACTIVATION_OPS, [grad])


def test_dense_qkv(back_end, dtype):
    weights = [back_end.randn(width, 48, dtype=dtype, scale=0.15) for width in (136, 40, 40)]
    biases = [back_end.randn(136, dtype=dtype), None, back_end.randn(40, dtype=dtype)]
    inputs = [back_end.randn(2, 41, 48, dtype=dtype), *[t for pair in zip(weights, biases, strict=True) for t in pair]]
    check_op(back_end, fused_qkv, lambda x, *p: [F.linear(x, *p[i : i + 2]) for i in (0, 2, 4)], inputs, ("dense_qkv",))


@pytest.mark.parametrize("onednn", [False, True][: 1 + torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_linear_on_every_cpu_gemm(back_end, dtype, onednn, layout, monkeypatch):
    monkeypatch.setattr(gemm, "PREFER_ONEDNN", onednn)
    monkeypatch.setattr(gemm, "NATIVE_DTYPES", {torch.float32})
    inputs = [relayout(back_end.randn(*shape, dtype=dtype), layout) for shape in ((2, 60, 72), (80, 72), (80,))]
    check_op(back_end, linear, F.linear, inputs, ())


def test_errors(back_end):
    x = back_end.randn(3, 8)
    with pytest.raises(ValueError, match=r"update must have shape \[3, 8\]"):
        mmkernels.add_layer_norm(x, x[:1], x[0])
    with pytest.raises(ValueError, match=r"bias must have shape \[8\]"):
        mmkernels.bias_activation(x, x[0, :4], "gelu")
    with pytest.raises(ValueError, match="kind must be one of gelu"):
        mmkernels.bias_activation(x, None, "relu")
