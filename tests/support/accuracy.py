"""Compares an op with fp64, at a tolerance that calibrates itself on PyTorch's own error."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import mmkernels


class BackEnd(NamedTuple):
    name: str  # as mmkernels.trace reports it
    device: str

    def randn(self, *shape, dtype=torch.float32, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, dtype)


def assert_accurate(what, actual, baseline, exact, factor):
    """The largest and the RMS error are at most `factor` times the baseline's, plus one rounding step of the result."""
    assert actual.shape == exact.shape, what
    assert actual.dtype == baseline.dtype, what
    if exact.numel() == 0:
        return
    info = torch.finfo(actual.dtype)
    for measure, size in (("largest", lambda t: t.abs().max()), ("RMS", lambda t: t.square().mean().sqrt())):
        error = size(actual.double() - exact)
        allowed = factor * size(baseline.double() - exact) + info.eps * (size(exact) + info.tiny)
        assert error <= allowed, f"{what}: {measure} error {error:.3g} is above {allowed:.3g}"


def _evaluate(function, inputs, cotangents, dtype=None):
    def leaf(tensor):
        if not tensor.is_floating_point():
            return tensor
        return (tensor if dtype is None else tensor.to(dtype)).detach().requires_grad_()

    inputs = tree_map_only(torch.Tensor, leaf, inputs)
    outputs = tree_leaves(function(*inputs))
    if not cotangents:
        cotangents += [torch.randn(out.shape).to(out) for out in outputs]
    leaves = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.requires_grad]
    grads = torch.autograd.grad(outputs, leaves, [g.to(out.dtype) for g, out in zip(cotangents, outputs, strict=True)])
    return [out.detach() for out in outputs], grads


def check_op(back_end, function, oracle, inputs, ops, cotangents=()):
    """Checks values and every float input's gradient, that `ops` ran on `back_end`, and that no input was written."""
    cotangents = list(cotangents)
    tensors = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    before = [x.clone() for x in tensors]
    with mmkernels.trace() as ran:
        actual = _evaluate(function, inputs, cotangents)
    assert {where for _, where in ran} <= {back_end.name}
    assert {op for op, _ in ran} >= set(ops[:1] if back_end.name == "reference" else ops)
    assert all(torch.equal(x, y) for x, y in zip(tensors, before, strict=True))
    baseline, exact = _evaluate(oracle, inputs, cotangents), _evaluate(oracle, inputs, cotangents, torch.float64)
    for part, (kind, factor) in enumerate((("output", 2), ("gradient", 3))):
        for i, triple in enumerate(zip(actual[part], baseline[part], exact[part], strict=True)):
            assert_accurate(f"{kind} {i}", *triple, factor)
    return actual


def relayout(tensor, layout):
    """The same values with other strides."""
    if layout == "contiguous":
        return tensor
    if layout == "transposed":
        return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor.repeat_interleave(2)[::2]
    padding = {"padded": 8, "misaligned": 1}[layout]
    wider = tensor.new_full([size + padding for size in tensor.shape], torch.nan if tensor.is_floating_point() else 1)
    return wider[(slice(padding, None),) * tensor.dim()].copy_(tensor)


LAYOUTS = ["contiguous", "transposed", "padded", "misaligned"]
