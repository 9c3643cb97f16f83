from typing import Any

import torch
from torch import Tensor

from mmkernels.ops.rope import reference
from mmkernels.runtime.checks import FLOATS, check_limit, check_tensor
from mmkernels.runtime.registry import Op


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate `x`, ``[B, heads, T, D]``, by `cos` and `sin`, each ``[B or 1, T, D]`` in any float dtype."""
    # The op checks the rest, once for each signature.
    if not (isinstance(x, Tensor) and isinstance(cos, Tensor) and isinstance(sin, Tensor) and _fits(x, cos, sin)):
        check_tensor("x", x, ("B", "heads", "T", "D"))
        check_angles(x.transpose(1, 2), cos, sin, x.shape[3])
    batch, heads, length, head_dim = x.shape
    rows = x.transpose(1, 2).flatten(2)
    rotated = reference.apply_rope(rows, cos, sin) if are_learned(cos, sin) else rotate(rows, cos, sin, False)
    return rotated.view(batch, length, heads, head_dim).transpose(1, 2)


def _fits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return x.dim() == 4 and cos.dim() == 3 and cos.shape[2] == x.shape[3] and not are_learned(cos, sin)


def are_learned(cos: Tensor, sin: Tensor) -> bool:
    """The kernels give no gradient for the angles, so angles that need one go through plain PyTorch."""
    return torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad)


def check_angles(x: Tensor, cos: Tensor, sin: Tensor, head_dim: int) -> None:
    """`x` is [B, T, ...]."""
    if head_dim < 2 or head_dim % 2:
        raise ValueError(f"head_dim must be even for rope, got {head_dim}")
    check_tensor("rope's cos", cos, ("B or 1", x.shape[1], head_dim), x, FLOATS)
    check_tensor("rope's sin", sin, cos.shape, cos)
    if cos.shape[0] != 1 and cos.shape[0] != x.shape[0]:
        raise ValueError(f"rope's cos must have batch size {x.shape[0]} or 1, got {cos.shape[0]}")


def check_fixed(cos: Tensor, sin: Tensor) -> None:
    if cos.requires_grad or sin.requires_grad:
        raise NotImplementedError("this op gives no gradient for cos and sin; mmkernels.apply_rope does")


def _check(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> None:
    check_tensor("x", x, ("B", "T", "heads * D"))
    check_tensor("rope's cos", cos, ("B or 1", "T", "D"), x, FLOATS)
    check_angles(x, cos, sin, cos.shape[2])
    check_limit("the number of tokens", x.shape[0] * x.shape[1])
    if x.shape[2] % cos.shape[2]:
        raise ValueError(f"x has width {x.shape[2]}, which is not a multiple of head_dim {cos.shape[2]}")


def rotate_plainly(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    return reference.apply_rope(x, cos, -sin.roll(sin.shape[2] // 2, dims=2) if transposed else sin)


rotate = Op(
    __package__,
    "apply_rope(Tensor x, Tensor cos, Tensor sin, bool transposed) -> Tensor",
    _check,
    lambda x, *_: x.new_empty(x.shape),
    rotate_plainly,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, cos, sin, ctx.transposed = inputs
    check_fixed(cos, sin)
    ctx.save_for_backward(cos, sin)


rotate.differentiate(lambda ctx, grad: (rotate(grad, *ctx.saved_tensors, not ctx.transposed), None, None, None), _save)
