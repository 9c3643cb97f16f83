from collections.abc import Sequence

import torch
from torch import Tensor

from mmkernels.ops.decoder_step.layer import Rope, Settings
from mmkernels.runtime import backends, gemm, native

MAX_BATCH = 12  # on a Zen 3 the GEMM kernel, op by op, draws level at 16


def serves(x: Tensor) -> bool:
    return x.is_cpu and len(x) <= MAX_BATCH and gemm.serves_few_rows(x.dtype)


def run_layers(
    x: Tensor,
    rope: Rope,
    mask: Tensor | None,
    weights: Sequence[Tensor | None],
    caches: Sequence[Tensor],
    settings: Settings,
) -> Tensor:
    """`run_layer` with SDPA, for one token, through several layers of one size.

    `weights` holds each layer's `Weights` in turn, and `caches` its keys and values, ``[B, kv heads, S, D]``, whose
    last token is written here. `mask` is bool ``[B or 1, 1, 1, S]``. The caller has checked all shapes and dtypes.
    """
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    native.call("decoder_step", x, rope[0].float(), rope[1].float(), mask, weights, caches, settings, out)
    backends.record("decoder_step", f"cpu/{native.instruction_set}")
    return out
