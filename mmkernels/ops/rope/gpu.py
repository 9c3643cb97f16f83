from torch import Tensor

from mmkernels.ops.rope import kernels
from mmkernels.runtime import gpu

_PAIRS_PER_PROGRAM = 2048


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, rotated: Tensor) -> None:
    rows, head_dim = gpu.dense_rows(x.flatten(0, 1)), cos.shape[2]
    heads, half = x.shape[2] // head_dim, gpu.power_of_two(head_dim // 2)
    block_heads = max(1, min(gpu.power_of_two(heads), _PAIRS_PER_PROGRAM // half))
    gpu.launch(
        kernels.apply_rope,
        len(rows) * gpu.ceil_div(heads, block_heads),
        x,
        *(rows, rows.stride(0), cos.contiguous(), sin.contiguous(), cos.shape[0] * cos.shape[1], rotated),
        HEADS=heads,
        HEAD_DIM=head_dim,
        TRANSPOSED=transposed,
        BLOCK_HEADS=block_heads,
        BLOCK_HALF=half,
    )
