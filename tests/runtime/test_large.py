"""Sizes past 32-bit offsets and past a GPU grid's 65,535."""

import pytest
import torch

import mmkernels
from tests.support import oracles


@pytest.mark.parametrize("shape", [(4096, 16, 17, 8), (65536, 1, 3, 8)])
def test_attention_with_many_heads(shape, device):
    q, k, v = (torch.randn(shape, device=device, requires_grad=True) for _ in range(3))
    results = [
        (out, *torch.autograd.grad(out.sum(), (q, k, v)))
        for out in (mmkernels.prefix_attention(q, k, v), oracles.attention(q, k, v))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_merge_past_2_to_the_31_elements(device):
    x = torch.zeros(3642, 576, 1024, dtype=torch.bfloat16, device=device)
    x[-2:] = tail = torch.randn(2, 576, 1024).to(x)
    results = []
    for source in (x.requires_grad_(), tail.requires_grad_()):
        out = mmkernels.window_merge(source, (24, 24), 2)
        results.append((out[-2:].clone(), torch.autograd.grad(out, source, out.detach())[0][-2:].clone()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.slow
def test_routing_past_2_to_the_31_elements(device):
    def randn(*shape):
        return torch.randn(shape, device=device).bfloat16()

    x, mask, weights = (
        randn(1, 175_000, 16),
        torch.rand(1, 175_000, device=device) < 0.5,
        (randn(12_288, 16), randn(12_288, 16)),
    )
    results = []
    for rows in (slice(None), slice(-64, None)):
        source = x[:, rows].clone().requires_grad_()
        out = mmkernels.routed_linear(source, mmkernels.route(mask[:, rows]), *weights)
        results.append((out[:, -64:].clone(), torch.autograd.grad(out, source, out.detach())[0][:, -64:].clone()))
    for large, small in zip(*results, strict=True):
        assert (large - small).abs().max() <= 2**-7 * small.abs().max()
