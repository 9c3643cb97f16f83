"""All of a pre-LayerNorm transformer layer that follows its attention, as one autograd node.

With few images a GPU waits for the host, and the host's time goes into autograd's nodes. These steps would be about
twenty. As in `activation.recompute`, the activation's result is not kept for backward but made again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmkernels.ops.activation.op import activate, activation_grads
from mmkernels.ops.add_norm.op import _add_norm, add_norm_grads
from mmkernels.ops.dense.op import linear
from mmkernels.runtime import backends
from mmkernels.runtime.casts import autocast_dtype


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
    next_epsilon: float


def layer_tail(x: Tensor, attended: Tensor, weights: Weights, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """The layer's output, and the next layer's norm of it if there are weights for that.

    `x` is the layer's input and `attended` what its attention gave, both ``[..., C]``. The caller has checked that
    kernels can run, and that the norms' weights have the dtype of `x`.
    """
    if torch.is_grad_enabled():
        return _Tail.apply(settings, x, attended, *weights)
    return _forward(x, attended, weights, settings)


def _forward(
    x: Tensor, attended: Tensor, weights: Weights, settings: Settings, kept: list[Tensor | None] | None = None
) -> tuple[Tensor, Tensor | None]:
    """Appends to `kept` what backward needs."""
    update = attended if weights.output is None else linear(attended, weights.output, weights.output_bias)
    x, normed = _add_norm(
        x, _scaled(update, weights.attention_scale), weights.norm, weights.norm_bias, settings.epsilon
    )
    if kept is not None and normed.dtype is not weights.first.dtype:
        normed = normed.to(weights.first.dtype)
    hidden = linear(normed, weights.first, weights.first_bias)
    if kept is not None:
        kept += update, x, normed, hidden
    del normed, update
    update = linear(activate(hidden, None, None, settings.activation, kept is None), weights.last, weights.last_bias)
    del hidden
    if kept is not None:
        kept.append(update)
    update = _scaled(update, weights.mlp_scale)
    if weights.next_norm is None:
        return x + update, None
    return _add_norm(x, update, weights.next_norm, weights.next_norm_bias, settings.next_epsilon)


def _scaled(update: Tensor, scale: Tensor | None) -> Tensor:
    return update if scale is None else update * scale


def _cast_products(weights: Weights, dtype: torch.dtype) -> Weights:
    """What autocast would do inside each product, done here so that backward can use the results."""
    names = ("output", "first", "last")
    return weights._replace(
        **{name: weight.to(dtype) for name in names if (weight := getattr(weights, name)) is not None}
    )


def _product(left: Tensor, right: Tensor) -> Tensor:
    return linear(left, right.T) if left.is_cpu else left.mm(right)


def _linear_grads(
    grad: Tensor, x: Tensor | None, weight: Tensor, for_bias: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Of the input, of the weight if `x` is given, and of the bias. All are in rows."""
    if grad.dtype is not weight.dtype:
        grad = grad.to(weight.dtype)
    grad_weight = None if x is None else _product(grad.t(), x.reshape(-1, weight.shape[1]))
    return _product(grad, weight), grad_weight, grad.sum(0) if for_bias else None


def _scale_grads(grad: Tensor, update: Tensor | None, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Of the update, in rows, and of the scale if `update` is given."""
    rows = grad.reshape(-1, grad.shape[-1])
    return _scaled(rows, scale), None if update is None else (rows * update.reshape(rows.shape)).sum(0)


class _Tail(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, x: Tensor, attended: Tensor, *given: Any) -> tuple[Tensor, Tensor | None]:
        weights, needed, kept = Weights(*given), Weights(*ctx.needs_input_grad[3:]), []  # type: ignore[var-annotated]
        ctx.settings, ctx.autocast_dtype = settings, autocast_dtype(x)
        if ctx.autocast_dtype is not None:
            weights = _cast_products(weights, ctx.autocast_dtype)
        total, next_normed = _forward(x, attended, weights, settings, kept)
        attention_update, middle, normed, hidden, mlp_update = kept
        ctx.save_for_backward(
            *(x, attended, weights.output, weights.first, weights.last),
            attention_update if needed.attention_scale else None,
            middle,
            normed if needed.first else None,
            hidden,
            mlp_update if needed.mlp_scale else None,
            None if next_normed is None else total,
            *given,
        )
        ctx.set_materialize_grads(False)
        return total, next_normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_next_normed: Tensor | None) -> tuple[Tensor | None, ...]:
        x, attended, output, first, last, attention_update, middle, normed, hidden, mlp_update, total, *given = (
            ctx.saved_tensors
        )
        weights, needed, settings = Weights(*given), Weights(*ctx.needs_input_grad[3:]), ctx.settings
        if torch.is_grad_enabled():
            return None, *_differentiable_grads(ctx, (x, attended, *given), (grad, grad_next_normed))
        grad, *of_next_norm = add_norm_grads(
            grad, grad_next_normed, total, weights.next_norm, settings.next_epsilon, *needed[-2:]
        )
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)

        rows, of_mlp_scale = _scale_grads(grad, mlp_update, weights.mlp_scale)
        hidden = hidden.view(-1, hidden.shape[-1])
        activated = activate(hidden, None, None, settings.activation) if needed.last else None
        rows, *of_last = _linear_grads(rows, activated, last, needed.last_bias)
        del activated
        rows = activation_grads(rows, hidden, None, None, settings.activation, False)[0]
        rows, *of_first = _linear_grads(rows, normed, first, needed.first_bias)
        grad, *of_norm = add_norm_grads(
            grad, rows.view(x.shape), middle, weights.norm, settings.epsilon, needed.norm, needed.norm_bias
        )

        rows, of_attention_scale = _scale_grads(grad, attention_update, weights.attention_scale)
        of_output: list[Tensor | None] = [None, None]
        if output is not None:
            rows, *of_output = _linear_grads(rows, attended if needed.output else None, output, needed.output_bias)
        of_weights = (*of_output, of_attention_scale, *of_norm, *of_first, *of_last, of_mlp_scale, *of_next_norm)
        return None, grad, rows.view(attended.shape), *of_weights


def _differentiable_grads(
    ctx: Any, inputs: tuple[Any, ...], grads: tuple[Tensor | None, Tensor | None]
) -> list[Tensor | None]:
    """By plain PyTorch, for a caller that wants gradients of gradients."""
    needed = ctx.needs_input_grad[1:]
    # Fresh views, or `attended`, which was computed from `x`, would add its gradient to that one's.
    x, attended, *given = inputs = tuple(
        t.view_as(t) if wanted else t for t, wanted in zip(inputs, needed, strict=True)
    )
    with (
        backends.backend("reference"),
        torch.autocast(x.device.type, ctx.autocast_dtype, ctx.autocast_dtype is not None),
    ):
        outputs = _forward(x, attended, Weights(*given), ctx.settings)
    used = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if grad is not None]
    leaves = [tensor for tensor, wanted in zip(inputs, needed, strict=True) if wanted]
    found = iter(
        torch.autograd.grad(
            [pair[0] for pair in used], leaves, [pair[1] for pair in used], create_graph=True, allow_unused=True
        )
    )
    return [next(found) if wanted else None for wanted in needed]
