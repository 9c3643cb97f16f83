from typing import Any

import torch
from torch import Tensor

from mmkernels.runtime import native


def decoder_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    native.call("attention_forward", q, k, v, None, None, *rest)


def decoder_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, *rest: Any
) -> None:
    *options, grad_q, grad_k, grad_v = rest
    batch, heads, length, head_dim = k.shape
    # A thread owns one query head, so the heads of a group write apart.
    apart = (grad_k, grad_v) if heads == q.shape[1] else k.new_empty(2, batch, q.shape[1], length, head_dim)
    native.call("attention_backward", grad, q, k, v, out, stats, None, None, *options, grad_q, *apart)
    if heads != q.shape[1]:
        for parts, total in zip(apart, (grad_k, grad_v), strict=True):
            torch.sum(parts.unflatten(1, (heads, -1)), 2, out=total)
