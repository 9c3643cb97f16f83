"""The ops around attention in a layer: norms and activations."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import mmkernels
from mmkernels.ops.activation.op import activate
from mmkernels.ops.activation.recompute import activated_linear
from tests.support.accuracy import LAYOUTS, check_op, relayout

NORM_OPS = ("add_layer_norm", "add_layer_norm_backward")
ACTIVATION_OPS = ("bias_activation", "bias_activation_backward")
GATED_OPS = ("gated_activation", "gated_activation_backward")
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def llama_norm(x, weight):
    return weight * F.rms_norm(x.double() if x.dtype == torch.float64 else x.float(), weight.shape, eps=1e-6).to(
        x.dtype
    )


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


@pytest.mark.parametrize("shape", [(2, 37, 384), (5, 43), (0, 3, 8)], ids=str)
def test_rms_norm(back_end, dtype, shape):
    inputs = back_end.randn(*shape, dtype=dtype) + 1, back_end.randn(shape[-1], dtype=dtype)
    ops = ("rms_norm", "rms_norm_backward") if shape[0] else ()
    check_op(back_end, mmkernels.rms_norm, llama_norm, inputs, ops)


def test_16_bit_results_round_where_transformers_does(back_end):
    """So that a patched language model keeps stock's answers. Only a near tie may round the other way."""
    x, up = back_end.randn(2, 64, 96, dtype=torch.bfloat16)
    assert (mmkernels.rms_norm(x, up[0]) != llama_norm(x, up[0])).float().mean() < 0.002
    assert (mmkernels.gated_activation(x, up, "silu") != F.silu(x) * up).float().mean() < 0.002


@pytest.mark.parametrize("kind", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gated_activation(back_end, dtype, kind, layout):
    x, up, grad = (relayout(back_end.randn(2, 19, 300, dtype=dtype, scale=2), layout) for _ in range(3))
    fused, oracle = partial(mmkernels.gated_activation, kind=kind), lambda x, up: ACTIVATIONS[kind](x) * up
    check_op(back_end, fused, oracle, (x, up), GATED_OPS, [grad])


@pytest.mark.parametrize("gated", [False, True])
def test_activation_is_redone_for_the_next_layers_gradient(back_end, dtype, gated):
    def fused(x, other, weight, bias):
        return activated_linear(x, *((None, other) if gated else (other, None)), "silu", weight, bias, True)

    def oracle(x, other, weight, bias):
        return F.linear(F.silu(x) * other if gated else F.silu(x + other), weight, bias)

    shapes = ((2, 9, 40), (2, 9, 40) if gated else (40,), (24, 40), (24,))
    inputs = [back_end.randn(*shape, dtype=dtype) for shape in shapes]
    check_op(back_end, fused, oracle, inputs, GATED_OPS if gated else ACTIVATION_OPS)


@torch.no_grad()
def test_inference_overwrites_only_an_input_that_it_owns(back_end):
    x, up = back_end.randn(9, 43), back_end.randn(9, 43)
    before, expected = x.clone(), activate(x, None, up, "silu")
    assert torch.equal(x, before)
    actual = activate(x, None, up, "silu", owns_x=True)
    assert torch.equal(actual, expected)
    assert (actual is x) == (back_end.name != "reference")


def test_errors(back_end):
    x = back_end.randn(3, 8)
    with pytest.raises(ValueError, match=r"update must have shape \[3, 8\]"):
        mmkernels.add_layer_norm(x, x[:1], x[0])
    with pytest.raises(ValueError, match=r"bias must have shape \[8\]"):
        mmkernels.bias_activation(x, x[0, :4], "gelu")
    with pytest.raises(ValueError, match=r"up must have shape \[3, 8\]"):
        mmkernels.gated_activation(x, x[:1], "silu")
    with pytest.raises(ValueError, match="kind must be one of gelu"):
        mmkernels.bias_activation(x, None, "relu")
