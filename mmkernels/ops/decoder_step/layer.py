"""What a layer computes, op by op, on any device. The CPU kernel does the same in one call."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from mmkernels.ops.activation.op import activate
from mmkernels.ops.activation.reference import KINDS
from mmkernels.ops.add_norm.op import _rms_norm
from mmkernels.ops.dense.op import linear
from mmkernels.ops.rope.op import rotate


class Weights(NamedTuple):
    """In the order of their use."""

    attention_norm: Tensor
    q: Tensor
    q_bias: Tensor | None
    k: Tensor
    k_bias: Tensor | None
    v: Tensor
    v_bias: Tensor | None
    q_norm: Tensor | None  # of each head
    k_norm: Tensor | None
    output: Tensor
    output_bias: Tensor | None
    mlp_norm: Tensor
    gate: Tensor
    gate_bias: Tensor | None
    up: Tensor
    up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None


class Settings(NamedTuple):
    attention_epsilon: float
    q_epsilon: float
    k_epsilon: float
    mlp_epsilon: float
    scale: float  # of the attention's scores
    activation: int  # an index into KINDS


def step(
    x: Tensor,
    rope: tuple[Tensor, Tensor],
    weights: Weights,
    settings: Settings,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """`x` is ``[B, 1, C]``. `attend` gets q, k and v as ``[B, heads, 1, D]`` and returns ``[B, 1, heads * D]``."""
    product = linear if x.is_cpu else functional.linear
    heads = (x.shape[0], -1, 1, rope[0].shape[2])
    normed = _rms_norm(x, weights.attention_norm, settings.attention_epsilon)
    q, k = product(normed, weights.q, weights.q_bias), product(normed, weights.k, weights.k_bias)
    v = product(normed, weights.v, weights.v_bias)
    if weights.q_norm is not None:
        q = _rms_norm(q.view(heads), weights.q_norm, settings.q_epsilon).view(q.shape)
        k = _rms_norm(k.view(heads), weights.k_norm, settings.k_epsilon).view(k.shape)
    attended = attend(rotate(q, *rope, False).view(heads), rotate(k, *rope, False).view(heads), v.view(heads))
    x = product(attended, weights.output, weights.output_bias).add_(x)

    normed = _rms_norm(x, weights.mlp_norm, settings.mlp_epsilon)
    gate, up = product(normed, weights.gate, weights.gate_bias), product(normed, weights.up, weights.up_bias)
    hidden = activate(gate, None, up, KINDS[settings.activation], owns_x=True)
    return product(hidden, weights.down, weights.down_bias).add_(x)


def shapes(width: int, inner: int, heads: int, kv_heads: int, head_dim: int) -> list[tuple[int, ...]]:
    """Of each of `Weights`."""

    def linear_layer(outputs: int, inputs: int) -> list[tuple[int, ...]]:
        return [(outputs, inputs), (outputs,)]

    return [
        (width,),
        *linear_layer(heads * head_dim, width),
        *linear_layer(kv_heads * head_dim, width) * 2,
        *[(head_dim,)] * 2,
        *linear_layer(width, heads * head_dim),
        (width,),
        *linear_layer(inner, width) * 2,
        *linear_layer(width, inner),
    ]
