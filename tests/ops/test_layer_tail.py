"""All that follows a layer's attention, as one autograd node."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from mmkernels.ops.layer_tail import Settings, Weights, layer_tail
from mmkernels.runtime.accuracy import excess_errors
from tests.support.accuracy import check_op

OPS = ("add_layer_norm", "bias_activation", "add_layer_norm_backward", "bias_activation_backward")


@pytest.fixture(autouse=True)
def fused_at_any_size(monkeypatch):
    monkeypatch.setattr("mmkernels.ops.layer_tail.HOST_BOUND", 0)


def make_inputs(back_end, dtype, leaves_out=()):
    shapes = Weights((48, 48), (48,), (48,), (48,), (48,), (72, 48), (72,), (48, 72), (48,), (48,), (48,), (48,))
    weights = [
        None if name.startswith(leaves_out) else back_end.randn(*shape, dtype=dtype, scale=0.15 if shape[1:] else 1)
        for name, shape in shapes._asdict().items()
    ]
    return back_end.randn(2, 19, 48, dtype=dtype), back_end.randn(2, 19, 48, dtype=dtype), weights


def fused(x, attended, weights):
    return [out for out in layer_tail(x, attended, weights, Settings(1e-3, "gelu"), 1e-2) if out is not None]


def oracle(x, attended, weights):
    w = Weights(*weights)
    update = attended if w.output is None else F.linear(attended, w.output, w.output_bias)
    x = x + (update if w.attention_scale is None else update * w.attention_scale)
    hidden = F.gelu(F.linear(F.layer_norm(x, (48,), w.norm, w.norm_bias, 1e-3), w.first, w.first_bias))
    update = F.linear(hidden, w.last, w.last_bias)
    x = x + (update if w.mlp_scale is None else update * w.mlp_scale)
    return [x] if w.next_norm is None else [x, F.layer_norm(x, (48,), w.next_norm, w.next_norm_bias, 1e-2)]


@pytest.fixture
def kernels(back_end):
    if back_end.name == "reference":
        pytest.skip("without kernels the stock layer runs")
    return back_end


@pytest.mark.parametrize("leaves_out", [(), ("output", "attention_scale", "mlp_scale", "next", "first_bias")], ids=len)
def test_values_and_gradients(kernels, dtype, leaves_out):
    check_op(kernels, fused, oracle, make_inputs(kernels, dtype, leaves_out), OPS)


@pytest.mark.parametrize("leaves_out", [(), ("mlp_scale", "next")], ids=len)
def test_within_a_checkpoint(kernels, leaves_out):
    inputs = make_inputs(kernels, torch.bfloat16, leaves_out)
    check_op(kernels, partial(checkpoint, fused, use_reentrant=False), oracle, inputs, OPS)


def gradients(function, x, attended, weights, leaves, **options):
    outputs = function(x, attended, weights)
    return torch.autograd.grad(sum(out.sin().sum() for out in outputs), leaves, **options)


@pytest.mark.parametrize("leaves_out", [(), ("attention_scale", "mlp_scale")], ids=len)
def test_under_autocast(kernels, leaves_out):
    if kernels.name != "gpu":
        pytest.skip("a CPU calls the layer's parts under autocast")
    x, attended, weights = make_inputs(kernels, torch.float32, leaves_out)
    attended, results = attended.bfloat16(), []
    for function, dtype in ((fused, None), (oracle, None), (oracle, torch.float64)):
        inputs = [None if t is None else t.to(dtype).detach().requires_grad_() for t in (x, attended, *weights)]
        lowered = torch.autocast(kernels.device, torch.bfloat16)(function)
        results.append(gradients(lowered, *inputs[:2], inputs[2:], [t for t in inputs if t is not None]))
    for index, each in enumerate(zip(*results, strict=True)):
        assert not list(excess_errors(f"gradient {index}", *each, 3))


def test_frozen_weights_and_second_derivatives(kernels):
    x, attended, weights = make_inputs(kernels, torch.float32)
    leaves, results = [x.requires_grad_(), Weights(*weights).first.requires_grad_()], []
    for function in (fused, oracle):
        first = gradients(function, x, attended * x, weights, leaves)
        again = gradients(function, x, attended * x, weights, leaves, create_graph=True)
        results.append((*first, *torch.autograd.grad(sum(grad.square().sum() for grad in again), leaves)))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()
