"""Checks an op on one back end against fp64."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import mmkernels
from mmkernels.runtime.accuracy import compare


class BackEnd(NamedTuple):
    name: str  # as mmkernels.trace reports it
    device: str

    def randn(self, *shape, dtype=torch.float32, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, dtype)


def check_op(back_end, function, oracle, inputs, ops, cotangents=()):
    """Checks values and every float input's gradient, that `ops` ran on `back_end`, and that no input was written."""
    tensors = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    before = [x.clone() for x in tensors]
    # The attention references call SDPA. In fp32, its fused CPU kernel is itself outside the tolerance on some draws.
    exact = back_end.name == "reference" and tensors[0].dtype == torch.float32
    with mmkernels.trace() as ran, sdpa_kernel(SDPBackend.MATH) if exact else nullcontext():
        actual, problems = compare(function, oracle, inputs, cotangents)
    assert not problems, problems
    assert {where for _, where in ran} <= {back_end.name}
    assert {op for op, _ in ran} >= set(ops[:1] if back_end.name == "reference" else ops)
    assert all(torch.equal(x, y) for x, y in zip(tensors, before, strict=True))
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
