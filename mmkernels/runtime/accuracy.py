"""Compares a function with fp64, at a tolerance that calibrates itself on a baseline's own error."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.runtime.private_torch import tree_leaves, tree_map_only

Results = tuple[list[Tensor], Sequence[Tensor]]  # outputs and gradients


def excess_errors(
    what: str, actual: Tensor, baseline: Tensor, exact: Tensor, factor: float, step: float | None = None
) -> Iterator[str]:
    """The largest and the RMS error may be `factor` times the baseline's, plus one rounding `step` of the result."""
    if (actual.shape, actual.dtype) != (baseline.shape, baseline.dtype):
        yield f"{what} is {actual.dtype} {list(actual.shape)}, not {baseline.dtype} {list(baseline.shape)}"
    elif exact.numel():
        info = torch.finfo(actual.dtype)
        for measure, size in (("largest", lambda t: t.abs().max()), ("RMS", lambda t: t.square().mean().sqrt())):
            error = size(actual.double() - exact)
            allowed = factor * size(baseline.double() - exact) + (step or info.eps) * (size(exact) + info.tiny)
            if not error <= allowed:
                yield f"{what}: {measure} error {error:.3g} is above {allowed:.3g}"


def _evaluate(function: Callable[..., Any], inputs: Any, cotangents: list[Tensor], dtype: Any = None) -> Results:
    def leaf(tensor: Tensor) -> Tensor:
        return tensor.to(dtype or tensor.dtype).detach().requires_grad_() if tensor.is_floating_point() else tensor

    inputs = tree_map_only(Tensor, leaf, inputs)
    outputs = tree_leaves(function(*inputs))
    if not cotangents:
        cotangents += [torch.randn(out.shape).to(out) for out in outputs]
    leaves = [x for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.requires_grad]
    grads = torch.autograd.grad(outputs, leaves, [g.to(out.dtype) for g, out in zip(cotangents, outputs, strict=True)])
    return [out.detach() for out in outputs], grads


def compare(
    function: Callable[..., Any], baseline: Callable[..., Any], inputs: Any, cotangents: Sequence[Tensor] = ()
) -> tuple[Results, list[str]]:
    """The function's outputs and gradients, and what is wrong with them. Values get a factor of 2, gradients of 3."""
    shared = list(cotangents)
    runs = [
        _evaluate(each, inputs, shared, dtype)
        for each, dtype in ((function, None), (baseline, None), (baseline, torch.float64))
    ]
    problems = [
        problem
        for part, (kind, factor) in enumerate((("output", 2), ("gradient", 3)))
        for index, (actual, base, exact) in enumerate(zip(*[run[part] for run in runs], strict=True))
        for problem in excess_errors(f"{kind} {index}", actual, base, exact, factor)
    ]
    return runs[0], problems
