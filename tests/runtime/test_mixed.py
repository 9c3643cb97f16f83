"""Norms and biases under autocast, where arguments come in several dtypes, and norms with unused parts."""

import pytest
import torch
import torch.nn.functional as F

import mmkernels
from tests.support.accuracy import check_op

WIDE, NARROW = torch.float32, torch.bfloat16


def under_autocast(back_end, function):
    return torch.autocast(back_end.device, NARROW)(function)


def test_a_wide_residual_takes_a_narrow_update(back_end):
    def oracle(x, update, weight, bias):
        return x + update, F.layer_norm(x + update, weight.shape, weight, bias)

    inputs = [back_end.randn(37, 40), back_end.randn(37, 40, dtype=NARROW), back_end.randn(40), back_end.randn(40)]
    function = under_autocast(back_end, mmkernels.add_layer_norm)
    check_op(back_end, function, oracle, inputs, ("add_layer_norm", "add_layer_norm_backward"))


def test_narrow_rows_take_wide_parameters(back_end):
    def norm(x, weight):
        return weight * F.rms_norm(x.to(weight.dtype), weight.shape, eps=1e-6).to(x.dtype)

    inputs = [back_end.randn(37, 40, dtype=NARROW), back_end.randn(40)]
    ops = ("rms_norm", "rms_norm_backward")
    check_op(back_end, under_autocast(back_end, mmkernels.rms_norm), norm, inputs, ops)
    function = under_autocast(back_end, lambda x, bias: mmkernels.bias_activation(x, bias, "gelu"))
    ops = ("bias_activation", "bias_activation_backward")
    check_op(back_end, function, lambda x, bias: F.gelu(x + bias.to(x.dtype)), inputs, ops)


def test_dtypes_mix_only_under_autocast(back_end):
    with pytest.raises(TypeError, match=r"weight must have dtype torch\.bfloat16"):
        mmkernels.rms_norm(back_end.randn(3, 8, dtype=NARROW), back_end.randn(8))


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("trained", [(), (2,), (3,), (2, 3)])
def test_unused_outputs_and_frozen_parameters(back_end, used, trained):
    inputs = [back_end.randn(*shape) for shape in ((37, 40), (37, 40), (40,), (40,))]
    leaves, flow = [inputs[index].requires_grad_() for index in (0, *trained)], back_end.randn(37, 40)
    total = inputs[0] + inputs[1]
    actual, expected = (
        torch.autograd.grad(outputs[used], leaves, flow, allow_unused=True)
        for outputs in (mmkernels.add_layer_norm(*inputs), (total, F.layer_norm(total, (40,), *inputs[2:])))
    )
    torch.testing.assert_close(actual, expected)
