"""What a layer computes, op by op, on any device. For one token, the CPU kernel does the same in one call."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from mmkernels.ops.activation.op import activate
from mmkernels.ops.activation.reference import KINDS
from mmkernels.ops.add_norm.op import _rms_norm
from mmkernels.ops.dense.op import dense_qkv, linear
from mmkernels.ops.rope.op import rotate

Rope = tuple[Tensor, Tensor]  # the cosine and the sine, [B or 1, T, D]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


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


def run_layer(x: Tensor, rope: Rope, weights: Weights, settings: Settings, attend: Attend) -> Tensor:
    """`x` is ``[B, T, C]``. `attend` gets q, k and v as ``[B, heads, T, D]`` and returns ``[B, T, heads * D]``."""
    product = linear if x.is_cpu else functional.linear
    x = product(attend(*_heads(x, rope, weights, settings)), weights.output, weights.output_bias).add_(x)
    normed = _rms_norm(x, weights.mlp_norm, settings.mlp_epsilon)
    gate, up = product(normed, weights.gate, weights.gate_bias), product(normed, weights.up, weights.up_bias)
    hidden = activate(gate, None, up, KINDS[settings.activation], owns_x=True)
    del normed, gate, up  # before the last product, where memory would peak
    return product(hidden, weights.down, weights.down_bias).add_(x)


def _heads(x: Tensor, rope: Rope, weights: Weights, settings: Settings) -> list[Tensor]:
    normed = _rms_norm(x, weights.attention_norm, settings.attention_epsilon)
    matrices, biases = (weights.q, weights.k, weights.v), (weights.q_bias, weights.k_bias, weights.v_bias)
    q, k, v = (
        dense_qkv(normed, matrices, biases) if x.is_cpu else map(functional.linear, [normed] * 3, matrices, biases)
    )
    (batch, length, _), head_dim = x.shape, rope[0].shape[2]
    if weights.q_norm is not None:
        q = _rms_norm(q.view(-1, head_dim), weights.q_norm, settings.q_epsilon).view(q.shape)
        k = _rms_norm(k.view(-1, head_dim), weights.k_norm, settings.k_epsilon).view(k.shape)
    rotated = rotate(q, *rope, False), rotate(k, *rope, False), v
    if length == 1:  # which saves the host three calls
        return [rows.view(batch, -1, 1, head_dim) for rows in rotated]
    return [rows.view(batch, length, -1, head_dim).transpose(1, 2) for rows in rotated]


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
