from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.add_norm.op import MAX_CHANNELS, cast_for_norm
from mmkernels.ops.inject import reference
from mmkernels.runtime.casts import cast_to_widest
from mmkernels.runtime.checks import check_limit, check_tensor
from mmkernels.runtime.registry import Op


def inject_prefix(
    patches: Tensor,
    prefix: Tensor,
    position_embedding: Tensor,
    *,
    view_index: Tensor | None = None,
    registers: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """``[prefix; patches] + position_embedding`` in one pass, then a LayerNorm if `norm_weight` is given.

    `patches` is ``[V, N, C]``. `prefix` is ``[rows, P, C]``, or ``[rows, C]`` or ``[C]`` for one token. It has one row
    for all views, one for each, or any number with `view_index`, ``[V]``, giving each view's. `position_embedding` is
    ``[P + N, C]``. `registers`, ``[R, C]``, go between prefix and patches and take no position embedding.
    """
    if (dims := prefix.dim()) in (1, 2):
        prefix = prefix.view(1, 1, prefix.shape[0]) if dims == 1 else prefix.unsqueeze(1)
    if view_index is not None and view_index.dtype == torch.int32:
        view_index = view_index.long()
    position, registers = _without_batch(position_embedding), None if registers is None else _without_batch(registers)
    return _inject(patches, prefix, position, view_index, registers, norm_weight, norm_bias, float(eps))


def _without_batch(table: Tensor) -> Tensor:
    return table[0] if table.dim() == 3 and table.shape[0] == 1 else table


def _length(patches: Tensor, prefix: Tensor, registers: Tensor | None) -> int:
    return prefix.shape[1] + (0 if registers is None else registers.shape[0]) + patches.shape[1]


def _check(
    patches: Tensor,
    prefix: Tensor,
    position: Tensor,
    view_index: Tensor | None,
    registers: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> None:
    check_tensor("patches", patches, ("V", "N", "C"))
    views, count, channels = patches.shape
    if count == 0:
        raise ValueError("patches must have at least one token in each view, got 0")
    check_limit("the number of channels", channels, MAX_CHANNELS)
    check_tensor("prefix", prefix, ("rows", "P", channels), patches)
    check_tensor("position_embedding", position, (prefix.shape[1] + count, channels), patches)
    if view_index is not None:
        check_tensor("view_index", view_index, (views,), patches, (torch.int64,))
        if views and prefix.shape[0] == 0:
            raise ValueError("prefix has no rows for view_index to choose from")
    elif prefix.shape[0] != 1 and prefix.shape[0] != views:
        raise ValueError(f"prefix has {prefix.shape[0]} rows for {views} views; give 1, {views}, or a view_index")
    for name, tensor, shape in (
        ("registers", registers, ("R", channels)),
        ("norm_weight", weight, (channels,)),
        ("norm_bias", bias, (channels,)),
    ):
        if tensor is not None:
            check_tensor(name, tensor, shape, patches)
    if weight is None and bias is not None:
        raise ValueError("norm_bias needs a norm_weight")
    check_limit("the number of tokens", views * _length(patches, prefix, registers))


def _allocate(patches: Tensor, prefix: Tensor, position: Tensor, index: Any, registers: Any, *_: Any) -> Tensor:
    return patches.new_empty(patches.shape[0], _length(patches, prefix, registers), patches.shape[2])


def _cast(dtype: torch.dtype, args: Sequence[Any]) -> Sequence[Any]:
    return cast_to_widest(dtype, args) if args[5] is None else cast_for_norm(dtype, args)


def _check_backward(grad: Tensor, patches: Tensor, prefix: Tensor, *rest: Any) -> None:
    position, view_index, registers, weight, eps = rest
    _check(patches, prefix, position, view_index, registers, weight, None, eps)
    check_tensor("norm_weight", weight, ("C",))
    check_tensor("grad", grad, (patches.shape[0], _length(patches, prefix, registers), patches.shape[2]), patches)


def _allocate_backward(grad: Tensor, patches: Tensor, prefix: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    views, length, channels = grad.shape
    return (
        grad.new_empty(patches.shape),
        grad.new_empty(views, prefix.shape[1], channels, dtype=torch.float32),
        grad.new_empty(3, length, channels, dtype=torch.float32),
    )


_INPUTS = "Tensor patches, Tensor prefix, Tensor position, Tensor? view_index, Tensor? registers, Tensor? weight"
_inject = Op(
    __package__,
    f"inject_prefix({_INPUTS}, Tensor? bias, float eps) -> Tensor",
    _check,
    _allocate,
    reference.inject_prefix,
    _cast,
)
# Only with a norm. Returns the gradient of the patches, that of each view's prefix, and sums over views: of the
# assembled tokens' gradient, and of the norm's weight's and bias's.
_inject_backward = Op(
    __package__,
    f"inject_prefix_backward(Tensor grad, {_INPUTS}, float eps) -> (Tensor, Tensor, Tensor)",
    _check_backward,
    _allocate_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    patches, *rest, _, ctx.eps = inputs
    ctx.patches_shape = patches.shape
    ctx.save_for_backward(None if rest[-1] is None else patches, *rest)  # only the norm reads the patches again


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    patches, prefix, position, view_index, registers, weight = ctx.saved_tensors
    count, lead = prefix.shape[1], grad.shape[1] - ctx.patches_shape[1]
    if weight is None:  # the patches' gradient is then a view, and a sum over views is all the work
        grad_patches, grad_prefix = grad[:, lead:], grad[:, :count].float()
        sums = grad.sum(0, keepdim=True) if any(ctx.needs_input_grad[1:5]) else grad.new_zeros(1, grad.shape[1], 1)
    else:
        grad_patches, grad_prefix, sums = _inject_backward(
            grad, patches, prefix, position, view_index, registers, weight, ctx.eps
        )
    if view_index is not None:
        grad_prefix = grad_prefix.new_zeros(prefix.shape).index_add(0, view_index, grad_prefix)
    elif prefix.shape[0] == 1:
        grad_prefix = sums[:1, :count]
    grad_position = sums[0] if lead == count else torch.cat((sums[0, :count], sums[0, lead:]))
    grad_norm = (None, None) if weight is None else sums[1:].sum(1).unbind()
    results: Any = (grad_patches, grad_prefix, grad_position, None, sums[0, count:lead], *grad_norm, None)
    return tuple(
        result.to(grad.dtype) if needed else None for result, needed in zip(results, ctx.needs_input_grad, strict=True)
    )


_inject.differentiate(_backward, _save)
