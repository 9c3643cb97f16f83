"""All of a pre-LayerNorm transformer layer that follows its attention.

In training it is one autograd node. As in `activation.recompute`, the activation's result is not kept for backward but
made again. A GPU with little to do waits for the host, though, and torch's own nodes cost the host less than one in
Python. So small training steps run on torch's ops there.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mmkernels.ops.activation.op import activate, activation_grads
from mmkernels.ops.activation.reference import bias_activation
from mmkernels.ops.add_norm.op import _add_norm, add_norm_grads
from mmkernels.ops.dense.op import linear
from mmkernels.runtime.casts import autocast_dtype
from mmkernels.runtime.deferred import Deferred

# Elements of a layer's input: 7 views of ViT-L/14-336. Smaller layers are taken to wait for the host. That follows from
# their arithmetic, and was not measured on a GPU.
HOST_BOUND = 2**22


class Weights(NamedTuple):
    """In the order of their use. The output projection, the layer scales and the next layer's norm are optional."""

    output: Tensor | None
    output_bias: Tensor | None
    attention_scale: Tensor | None
    norm: Tensor
    norm_bias: Tensor | None
    first: Tensor
    first_bias: Tensor | None
    last: Tensor
    last_bias: Tensor | None
    mlp_scale: Tensor | None
    next_norm: Tensor | None
    next_norm_bias: Tensor | None


class Settings(NamedTuple):
    epsilon: float
    activation: str


def layer_tail(
    x: Tensor, attended: Tensor, weights: Sequence[Any], settings: Settings, next_epsilon: float
) -> tuple[Tensor, Tensor | None]:
    """The layer's output and, if there are weights for it and it was fused, the next layer's norm of that.

    `x` is the layer's input and `attended` what its attention gave, both ``[..., C]``. `weights` are the fields of
    `Weights`. The caller has checked that kernels can run.
    """
    if not torch.is_grad_enabled():
        return _forward(x, attended, weights, settings, next_epsilon)
    if x.is_cuda and x.numel() < HOST_BOUND:
        return _by_torch(x, attended, weights, settings), None
    deferred = Deferred()
    total, next_normed = _Tail.apply((settings, next_epsilon), deferred, x, attended, *weights)
    return deferred.finish(total), next_normed


def _by_torch(x: Tensor, attended: Tensor, weights: Sequence[Any], settings: Settings) -> Tensor:
    """In rows, which saves each product two views and their nodes."""
    output, output_bias, attention_scale, norm, norm_bias, first, first_bias, last, last_bias, mlp_scale, *_ = weights
    update = attended.flatten(0, -2)
    update = update if output is None else functional.linear(update, output, output_bias)
    rows = x.flatten(0, -2) + _scaled(update, attention_scale)
    hidden = functional.linear(
        functional.layer_norm(rows, norm.shape, norm, norm_bias, settings.epsilon), first, first_bias
    )
    update = functional.linear(bias_activation(hidden, None, settings.activation), last, last_bias)
    return (rows + _scaled(update, mlp_scale)).view(x.shape)


def _forward(
    x: Tensor,
    attended: Tensor,
    weights: Sequence[Any],
    settings: Settings,
    next_epsilon: float,
    kept: list[Tensor | None] | None = None,
    deferred: Deferred | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Appends to `kept` what backward needs. `deferred` gets the work after that, if there is no more to keep."""
    output, output_bias, attention_scale, norm, norm_bias, first, first_bias, last, last_bias, mlp_scale, *next_norm = (
        weights
    )
    product = linear if x.is_cpu else functional.linear
    update = attended if output is None else product(attended, output, output_bias)
    x, normed = _add_norm(x, _scaled(update, attention_scale), norm, norm_bias, settings.epsilon)
    if kept is not None and normed.dtype is not first.dtype:
        normed = normed.to(first.dtype)
    hidden = product(normed, first, first_bias)
    if kept is not None:
        kept += update, x, normed, hidden
    del normed, update
    if kept is not None and deferred is not None and mlp_scale is None and next_norm[0] is None:
        kept.append(None)
        return deferred.result(partial(_add_mlp, x, hidden, settings.activation, last, last_bias), x, x.shape), None
    update = product(activate(hidden, None, None, settings.activation, kept is None), last, last_bias)
    del hidden
    if kept is not None:
        kept.append(update)
    update = _scaled(update, mlp_scale)
    return (x + update, None) if next_norm[0] is None else _add_norm(x, update, *next_norm, next_epsilon)


def _add_mlp(x: Tensor, hidden: Tensor, activation: str, last: Tensor, last_bias: Tensor | None) -> Tensor:
    return x + linear(activate(hidden, None, None, activation), last, last_bias)


def _scaled(update: Tensor, scale: Tensor | None) -> Tensor:
    return update if scale is None else update * scale


def _product(left: Tensor, right: Tensor) -> Tensor:
    return linear(left, right.T) if left.is_cpu else left.mm(right)


def _linear_grads(
    grad: Tensor, x: Tensor | None, weight: Tensor, for_bias: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Of the input, of the weight if `x` is given, and of the bias. All are in rows."""
    if grad.dtype is not weight.dtype:
        grad = grad.to(weight.dtype)
    grad_weight = None if x is None else _product(grad.t(), x.flatten(0, -2))
    return _product(grad, weight), grad_weight, grad.sum(0) if for_bias else None


def _scale_grads(grad: Tensor, update: Tensor | None, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Of the update, in rows, and of the scale if `update` is given."""
    rows = grad.flatten(0, -2)
    if scale is None:
        return rows, None
    return rows * scale, None if update is None else (rows * update.flatten(0, -2)).sum(0)


class _Tail(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, constants: tuple[Settings, float], deferred: Deferred, x: Tensor, attended: Tensor, *given: Any
    ) -> Any:
        weights = ctx.weights = Weights(*given)
        needed = ctx.needed = Weights(*ctx.needs_input_grad[4:])
        dtype, kept = autocast_dtype(x), []  # type: ignore[var-annotated]
        if dtype is not None:  # what autocast would do inside each product, so that backward can use the results
            output = None if weights.output is None else weights.output.to(dtype)
            weights = weights._replace(output=output, first=weights.first.to(dtype), last=weights.last.to(dtype))
        total, next_normed = _forward(x, attended, weights, *constants, kept, deferred)
        attention_update, middle, normed, hidden, mlp_update = kept
        ctx.settings = *constants, dtype
        ctx.save_for_backward(
            *(x, attended, weights.output, weights.first, weights.last, weights.norm, middle, hidden),
            attention_update if needed.attention_scale else None,
            normed if needed.first else None,
            mlp_update if needed.mlp_scale else None,
            None if next_normed is None else total,
        )
        ctx.set_materialize_grads(False)
        return total, next_normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_next_normed: Tensor | None) -> tuple[Tensor | None, ...]:
        x, attended, output, first, last, norm, middle, hidden, *optional = ctx.saved_tensors
        attention_update, normed, mlp_update, total = optional
        weights, needed, (settings, next_epsilon, _) = ctx.weights, ctx.needed, ctx.settings
        if torch.is_grad_enabled():
            return None, None, *_differentiable_grads(ctx, (x, attended, *weights), (grad, grad_next_normed))
        grad, *of_next_norm = add_norm_grads(
            grad, grad_next_normed, total, weights.next_norm, next_epsilon, *needed[-2:]
        )
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)

        rows, of_mlp_scale = _scale_grads(grad, mlp_update, weights.mlp_scale)
        hidden = hidden.flatten(0, -2)
        activated = activate(hidden, None, None, settings.activation) if needed.last else None
        rows, *of_last = _linear_grads(rows, activated, last, needed.last_bias)
        del activated
        rows = activation_grads(rows, hidden, None, None, settings.activation, False)[0]
        rows, *of_first = _linear_grads(rows, normed, first, needed.first_bias)
        grad, *of_norm = add_norm_grads(
            grad, rows.view_as(x), middle, norm, settings.epsilon, needed.norm, needed.norm_bias
        )

        assert grad is not None
        rows, of_attention_scale = _scale_grads(grad, attention_update, weights.attention_scale)
        of_output: list[Tensor | None] = [None, None]
        if output is not None:
            rows, *of_output = _linear_grads(rows, attended if needed.output else None, output, needed.output_bias)
        of_weights = (*of_output, of_attention_scale, *of_norm, *of_first, *of_last, of_mlp_scale, *of_next_norm)
        return None, None, grad, rows.view_as(attended), *of_weights


def _differentiable_grads(ctx: Any, inputs: Sequence[Any], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """By torch's ops, for a caller that wants gradients of gradients."""
    needed, (settings, next_epsilon, dtype) = ctx.needs_input_grad[2:], ctx.settings
    # Fresh views, or `attended`, which was computed from `x`, would add its gradient to that one's.
    inputs = [tensor.view_as(tensor) if wanted else tensor for tensor, wanted in zip(inputs, needed, strict=True)]
    x, attended, *weights, next_norm, next_norm_bias = inputs
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
        total = _by_torch(x, attended, weights, settings)
        normed = (
            None
            if grads[1] is None
            else functional.layer_norm(total, next_norm.shape, next_norm, next_norm_bias, next_epsilon)
        )
    flows: Any = [(output, grad) for output, grad in zip((total, normed), grads, strict=True) if grad is not None]
    outputs, cotangents = zip(*flows, strict=True)
    leaves = list(compress(inputs, needed))
    found = iter(torch.autograd.grad(outputs, leaves, cotangents, create_graph=True, allow_unused=True))
    return [next(found) if wanted else None for wanted in needed]
