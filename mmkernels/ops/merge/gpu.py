"""Launches csrc/cuda/merge.cu."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from mmkernels.ops.merge.geometry import Layout, layout
from mmkernels.runtime import gpu, nvrtc

_ELEMENTS = {torch.float32: "float", torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
_JOB, _RUN = struct.Struct("=7q4i"), struct.Struct("=2q2i")  # Job after its two pointers, and GridRun
_MAX_RUNS = 160  # changes of grid size that fit the 4 KB of a launch's parameters
_THREADS = 256


def _launch(kernel: str, cells: Tensor, merged: Tensor, geometry: Layout) -> None:
    (batch, tokens, channels), item = merged.shape, merged.element_size()
    addresses = (cells.data_ptr(), merged.data_ptr())
    strides = (*cells.stride()[:2], *merged.stride()[:2])
    pack = math.gcd(16 // item, addresses[0] // item, addresses[1] // item, channels, *strides)
    across = min(gpu.power_of_two(channels // pack), _THREADS)
    capacity = 1 if len(geometry.runs) == 1 else _MAX_RUNS
    defines = (f"MMK_ELEMENT={_ELEMENTS[merged.dtype]}", f"MMK_PACK={pack}", f"MMK_RUNS={capacity}")
    for start in range(0, len(geometry.runs), capacity):
        runs, later = geometry.runs[start : start + capacity], geometry.runs[start + capacity : start + capacity + 1]
        count = (later[0][1] if later else tokens) - runs[0][1]
        job = _JOB.pack(
            *[stride // pack for stride in strides],
            *(batch, runs[0][1], count, channels // pack, geometry.window_height, geometry.window_width, len(runs)),
        )
        job += b"".join([_RUN.pack(*run) for run in runs]).ljust(capacity * _RUN.size, b"\0")
        down = _THREADS // across
        nvrtc.launch(
            "merge.cu", defines, kernel, gpu.ceil_div(batch * count, down), (across, down), (cells, merged), job
        )


def window_merge(x: Tensor, sizes: Sequence[int], window: Sequence[int], prefix: int, merged: Tensor) -> None:
    _launch("merge_forward", gpu.dense_rows(x), merged, layout(sizes, window, prefix))


def window_merge_packed(x: Tensor, sizes: Sequence[int], window: Sequence[int], merged: Tensor) -> None:
    window_merge(x[None], sizes, window, 0, merged[None])


def window_merge_backward(
    grad: Tensor, sizes: Sequence[int], window: Sequence[int], prefix: int, grad_x: Tensor
) -> None:
    _launch("merge_backward", grad_x, gpu.dense_rows(grad), layout(sizes, window, prefix))
