"""The first-use check of the norms."""

from functools import partial

import torch
from torch import Tensor

from mmkernels.ops.add_norm import reference
from mmkernels.runtime.probes import Probe, pull_back, rows


def _add_norm_backward(
    grad_normed: Tensor, grad_total: Tensor | None, total: Tensor, weight: Tensor, eps: float, parameters: int
) -> tuple[Tensor, ...]:
    def norm(total: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return reference.add_layer_norm(total, total.new_zeros(()), weight, bias, eps)[1]

    grad, *parameter_grads = pull_back(norm, (total, weight, torch.zeros_like(weight)), grad_normed)
    return grad if grad_total is None else grad + grad_total, *parameter_grads[:parameters]


def _rms_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float, for_weight: bool) -> tuple[Tensor, ...]:
    return pull_back(partial(reference.rms_norm, eps=eps), (x, weight), grad)[: 1 + for_weight]


add_layer_norm = Probe(lambda x, update, *rest: [(rows(x), rows(update), *rest)], reference.add_layer_norm)
add_layer_norm_backward = Probe(lambda *args: [(*map(rows, args[:3]), *args[3:])], _add_norm_backward)
rms_norm = Probe(lambda x, *rest: [(rows(x), *rest)], reference.rms_norm)
rms_norm_backward = Probe(lambda grad, x, *rest: [(rows(grad), rows(x), *rest)], _rms_backward)
