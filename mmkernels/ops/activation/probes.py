"""The first-use check of the activations."""

from functools import partial

from torch import Tensor

from mmkernels.ops.activation import reference
from mmkernels.runtime.probes import Probe, pull_back, rows


def _bias_backward(grad: Tensor, x: Tensor, bias: Tensor | None, kind: str) -> tuple[Tensor, ...]:
    return pull_back(partial(reference.bias_activation, bias=bias, kind=kind), (x,), grad)


def _gated_backward(grad: Tensor, x: Tensor, up: Tensor, kind: str) -> tuple[Tensor, ...]:
    return pull_back(partial(reference.gated_activation, kind=kind), (x, up), grad)


bias_activation = Probe(lambda x, *rest: [(rows(x), *rest)], reference.bias_activation)
bias_activation_backward = Probe(lambda grad, x, *rest: [(rows(grad), rows(x), *rest)], _bias_backward)
gated_activation = Probe(lambda x, up, kind: [(rows(x), rows(up), kind)], reference.gated_activation)
gated_activation_backward = Probe(lambda *args: [(*map(rows, args[:3]), args[3])], _gated_backward)
