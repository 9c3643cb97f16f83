"""routed_linear and routed_qkv: one or three projections, with the same checks, kernels and backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.dense.op import linear
from mmkernels.ops.rope import op as rope_op
from mmkernels.ops.rope import reference as rope_reference
from mmkernels.ops.routed import reference
from mmkernels.ops.routed.arguments import Biases, Projection, split_qkv
from mmkernels.ops.routed.plan import RoutingPlan, check_plan
from mmkernels.runtime.casts import autocast_dtype, cast_down
from mmkernels.runtime.checks import as_int, check_rows, check_tensor
from mmkernels.runtime.registry import Op

Norm = Callable[[Tensor], Tensor]
_QKV = ("q ", "k ", "v ")


def routed_linear(
    x: Tensor,
    plan: RoutingPlan | None,
    text_weight: Tensor,
    visual_weight: Tensor,
    text_bias: Tensor | None = None,
    visual_bias: Tensor | None = None,
) -> Tensor:
    """Multiply each token of `x`, ``[B, T, K]``, by its own modality's ``[N, K]`` weight. No plan means all text."""
    projection = Projection(text_weight, visual_weight, text_bias, visual_bias)
    return _all_text(x, projection, "") if plan is None else _linear(x, *_unpack(plan), *projection)


def routed_qkv(
    x: Tensor,
    plan: RoutingPlan | None,
    text_weights: Sequence[Tensor],
    visual_weights: Sequence[Tensor],
    *,
    head_dim: int,
    text_biases: Biases | None = None,
    visual_biases: Biases | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    qk_norm: tuple[Norm, Norm] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Project `x`, ``[B, T, K]``, to q, k and v, each ``[B, heads, T, head_dim]``, with each token's own expert.

    Weights and biases are ``(q, k, v)`` triples; k and v may be narrower. `rope` is ``(cos, sin)``, each
    ``[B or 1, T, head_dim]``. `qk_norm` is two callables, applied to q's and k's heads before RoPE, as in Qwen3.
    """
    projections = tuple(
        zip(
            _triple("text_weights", text_weights),
            _triple("visual_weights", visual_weights),
            _triple("text_biases", text_biases),
            _triple("visual_biases", visual_biases),
            strict=True,
        )
    )
    if rope is not None and (isinstance(rope, Tensor) or len(rope) != 2):
        raise ValueError("rope must be a pair (cos, sin)")
    head_dim = as_int("head_dim", head_dim)
    if plan is None:
        named = [Projection(*parts) for parts in projections]
        outputs = [_all_text(x, projection, name) for projection, name in zip(named, _QKV, strict=True)]
        _check_heads(named, head_dim)
        return finish_qkv(outputs, head_dim, rope, qk_norm)
    fused_rope = None if rope is None or qk_norm is not None or rope_op.are_learned(*rope) else rope
    q, k, v = projections
    outputs = _qkv(x, *_unpack(plan), *q, *k, *v, *(fused_rope or (None, None)), head_dim)
    return finish_qkv(outputs, head_dim, rope if fused_rope is None else None, qk_norm)


def _triple(name: str, triple: Biases | None) -> Sequence[Any]:
    if triple is None:
        return None, None, None
    if isinstance(triple, Tensor) or len(triple) != 3:
        raise ValueError(f"{name} must be three separate tensors (q, k, v), got {len(triple)} items")
    return triple


def finish_qkv(
    projected: Sequence[Tensor], head_dim: int, rope: tuple[Tensor, Tensor] | None, qk_norm: tuple[Norm, Norm] | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Split three ``[B, T, N]`` projections into heads, then norm and rotate q and k."""
    batch, length, _ = projected[0].shape
    q, k, v = [rows.view(batch, length, rows.shape[2] // head_dim, head_dim) for rows in projected]
    if qk_norm is not None:
        q, k = qk_norm[0](q), qk_norm[1](k)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return (q, k, v) if rope is None else (rope_op.apply_rope(q, *rope), rope_op.apply_rope(k, *rope), v)


def _unpack(plan: RoutingPlan) -> RoutingPlan:
    if not isinstance(plan, tuple) or len(plan) != 2:
        raise TypeError(f"plan must be the result of mmkernels.route(visual_mask), or None; got {type(plan).__name__}")
    return plan


def _all_text(x: Tensor, projection: Projection, name: str) -> Tensor:
    _check_projection(x, projection, name, mixed=autocast_dtype(x) is not None)
    weight, visual_weight, bias, visual_bias = projection
    if torch.is_grad_enabled():
        # An empty sum ties the idle expert to the output. Its gradient is then zero, not None, so a rank that saw
        # only text still takes part in the all-reduce.
        for idle in (visual_weight, visual_bias):
            if idle is not None and idle.requires_grad:
                zero = idle[:0].sum().to(weight.dtype)
                bias = zero.expand(len(weight)) if bias is None else bias + zero
    return linear(x, weight, bias)


def _check_projection(x: Tensor, projection: Projection, name: str, mixed: bool = False) -> None:
    check_tensor("x", x, ("B", "T", "K"))
    dtypes = (torch.float32, torch.float16, torch.bfloat16, x.dtype) if mixed else None
    weight = projection.text_weight
    check_tensor(f"the {name}text weight", weight, ("N", x.shape[2]), x, dtypes)
    check_tensor(f"the {name}visual weight", projection.visual_weight, weight.shape, x, dtypes)
    for expert, bias in (("text", projection.text_bias), ("visual", projection.visual_bias)):
        if bias is not None:
            check_tensor(f"the {name}{expert} bias", bias, weight.shape[:1], x, dtypes)
    if weight.numel() == 0:
        raise ValueError(f"the {name}text weight must not be empty, got shape {list(weight.shape)}")


def _check_heads(projections: Sequence[Projection], head_dim: int) -> None:
    for name, projection in zip(_QKV, projections, strict=True):
        width = projection.text_weight.shape[0]
        if head_dim < 1 or width % head_dim:
            raise ValueError(f"the {name}weight has {width} rows, which is not a multiple of head_dim {head_dim}")


def _check_linear(x: Tensor, order: Tensor, text_count: Tensor, *projection: Any) -> None:
    _check_projection(x, Projection(*projection), "")
    check_plan(x, order, text_count)


def _check_qkv(x: Tensor, order: Tensor, text_count: Tensor, *rest: Any) -> None:
    projections, (cos, sin, head_dim) = split_qkv(rest)
    for projection, name in zip(projections, _QKV, strict=True):
        _check_projection(x, projection, name)
    check_plan(x, order, text_count)
    _check_heads(projections, head_dim)
    if cos is not None or sin is not None:
        rope_op.check_angles(x, cos, sin, head_dim)


def _check_grads(grads: list[Tensor], order: Tensor, text_count: Tensor) -> None:
    if not 1 <= len(grads) <= 3:
        raise ValueError(f"grads must hold 1 to 3 tensors, got {len(grads)}")
    for grad in grads:
        check_tensor("each of grads", grad, ("B", "T", "N"), grads[0])
        check_rows("each of grads", grad)
        check_plan(grad, order, text_count)


def _check_input_grad(
    grads: list[Tensor], order: Tensor, text_count: Tensor, text_weights: list[Tensor], visual_weights: list[Tensor]
) -> None:
    _check_grads(grads, order, text_count)
    for grad, *weights in zip(grads, text_weights, visual_weights, strict=True):
        check_tensor("the first weight", text_weights[0], ("N", "K"), grad)
        check_rows("the first weight", text_weights[0])
        for weight in weights:
            check_tensor("each weight", weight, (grad.shape[2], text_weights[0].shape[1]), grad)


def _check_weight_grad(grads: list[Tensor], x: Tensor, order: Tensor, text_count: Tensor, *_: bool) -> None:
    _check_grads(grads, order, text_count)
    check_tensor("x", x, (*order.shape, "K"), grads[0])
    check_rows("x", x)


def _allocate_output(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1], weight.shape[0])


def _allocate_weight_grads(
    grads: list[Tensor], x: Tensor, order: Tensor, text_count: Tensor, visual: bool, biases: bool
) -> list[Tensor]:
    weights = [x.new_empty(grad.shape[2], x.shape[2]) for grad in grads]
    return weights + [x.new_empty(grad.shape[2]) for grad in grads if biases]


def qkv_reference(x: Tensor, order: Tensor, text_count: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    projections, (cos, sin, _) = split_qkv(rest)
    q, k, v = [reference.routed_linear(x, order, text_count, *projection) for projection in projections]
    return (q, k, v) if cos is None else (*[rope_reference.apply_rope(heads, cos, sin) for heads in (q, k)], v)


def _schema(prefix: str) -> str:
    return ", ".join(f"Tensor{'?' * field.endswith('bias')} {prefix}{field}" for field in Projection._fields)


_PLAN = "Tensor order, Tensor text_count"
_linear = Op(
    __package__,
    f"routed_linear(Tensor x, {_PLAN}, {_schema('')}) -> Tensor",
    _check_linear,
    lambda x, order, text_count, weight, *_: _allocate_output(x, weight),
    reference.routed_linear,
    cast_down,
)
_qkv = Op(
    __package__,
    f"routed_qkv(Tensor x, {_PLAN}, {_schema('q_')}, {_schema('k_')}, {_schema('v_')}, "
    "Tensor? cos, Tensor? sin, SymInt head_dim) -> (Tensor, Tensor, Tensor)",
    _check_qkv,
    lambda x, order, text_count, *rest: tuple(_allocate_output(x, p.text_weight) for p in split_qkv(rest)[0]),
    qkv_reference,
    lambda dtype, args: (*cast_down(dtype, args[:-3]), *args[-3:]),  # the angles keep their precision
)
_input_grad = Op(
    __package__,
    f"routed_input_grad(Tensor[] grads, {_PLAN}, Tensor[] text_weights, Tensor[] visual_weights) -> Tensor",
    _check_input_grad,
    lambda grads, order, text_count, weights, _: grads[0].new_empty(*order.shape, weights[0].shape[1]),
)
# Returns one expert's weight gradient for each of `grads`, and then, with `biases`, its bias gradient for each.
_weight_grad = Op(
    __package__,
    f"routed_weight_grad(Tensor[] grads, Tensor x, {_PLAN}, bool visual, bool biases) -> Tensor[]",
    _check_weight_grad,
    _allocate_weight_grads,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, order, text_count, *rest = inputs
    projections, (cos, sin, _) = split_qkv(rest) if len(rest) > 4 else ([Projection(*rest)], (None, None, None))
    if cos is not None and sin is not None:
        rope_op.check_fixed(cos, sin)
    trained = any(tensor is not None and tensor.requires_grad for projection in projections for tensor in projection)
    weights = [weight for projection in projections for weight in projection[:2]]
    ctx.save_for_backward(x if trained else None, order, text_count, cos, sin, *weights)


def _backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
    x, order, text_count, cos, sin, *weights = ctx.saved_tensors
    grads, needed = list(output_grads), ctx.needs_input_grad
    if cos is not None:
        grads[:2] = [rope_op.rotate(grad, cos, sin, True) for grad in grads[:2]]
    results: list[Tensor | None] = [None] * len(needed)
    if needed[0]:
        results[0] = _input_grad(grads, order, text_count, weights[::2], weights[1::2])
    for visual in (False, True):
        # A projection's four arguments follow x and the plan; an expert's bias stands two after its weight.
        slots = {3 + 4 * i + visual: grad for i, grad in enumerate(grads)}
        slots = {slot: grad for slot, grad in slots.items() if needed[slot] or needed[slot + 2]}
        if slots:
            biases = any(needed[slot + 2] for slot in slots)
            found = _weight_grad(list(slots.values()), x, order, text_count, visual, biases)
            for slot, result in zip([*slots, *[slot + 2 for slot in slots if biases]], found, strict=True):
                results[slot] = result if needed[slot] else None
    return tuple(results)


_linear.differentiate(_backward, _save)
_qkv.differentiate(_backward, _save)
