from typing import Any

from torch import Tensor

from mmkernels.ops.attention.op import scale_of
from mmkernels.ops.attention.packing import check_bounds
from mmkernels.runtime import native


def prefix_attention(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Any, cu_seqlens: Any, scale: float | None, out: Tensor, stats: Tensor
) -> None:
    check_bounds(cu_seqlens, q.shape[2])
    native.call("attention_forward", q, k, v, key_mask, cu_seqlens, None, False, scale_of(q, scale), out, stats)


def prefix_attention_backward(grad: Tensor, *args: Any) -> None:
    *saved, cu_seqlens, scale, grad_q, grad_k, grad_v = args
    check_bounds(cu_seqlens, grad.shape[2])
    native.call(
        "attention_backward", grad, *saved, cu_seqlens, None, False, scale_of(grad, scale), grad_q, grad_k, grad_v
    )
