"""Argument checks. Each error names the argument, what came, and what would do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.runtime.backends import KERNEL_DTYPES

FLOATS = (*KERNEL_DTYPES, torch.float64)
MAX_INDEX = 2**31 - 2**16  # kernels count tokens in 32 bits and may step one tile past the end


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    like: Tensor | None = None,
    dtypes: Sequence[torch.dtype] | None = None,
) -> None:
    """In `shape`, a string stands for any size. The device, and by default the dtype, must be those of `like`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    sizes = tensor.shape
    fits = len(sizes) == len(shape)
    for size, wanted in zip(sizes, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or size == wanted)
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(sizes)}")
    dtypes = dtypes or (FLOATS if like is None else (like.dtype,))
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if like is not None and tensor.device != like.device:
        raise ValueError(f"{name} must be on device {like.device} with the other inputs, got {tensor.device}")


def check_limit(what: str, value: int, limit: int = MAX_INDEX) -> None:
    if value > limit:
        raise ValueError(f"{what} is {value}, above the limit of {limit}")


def check_rows(name: str, tensor: Tensor) -> None:
    """For ops on the last dimension of a tensor of any rank."""
    check_tensor(name, tensor, ("...",) * (getattr(tensor, "ndim", 1) - 1) + ("C",))
    if tensor.shape[-1] == 0:
        raise ValueError(f"{name} must have at least one channel, got shape {list(tensor.shape)}")
    check_limit("the number of rows", tensor.numel() // tensor.shape[-1])


def check_values(valid: Tensor, message: str) -> None:
    """Raise on the CPU. On a GPU assert on the device, as torch's indexing does, since reading back would stall."""
    if not valid.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(valid, message)
    elif not valid:
        raise ValueError(message)


def as_int(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not (isinstance(value, (int, torch.SymInt)) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return value if isinstance(value, (int, torch.SymInt)) else value.__index__()  # type: ignore[return-value]


def as_pair(name: str, value: Any) -> tuple[int, int]:
    if not hasattr(value, "__len__") or len(value) != 2:
        raise ValueError(f"{name} must be a pair (height, width), got {value!r}")
    return as_int(name, value[0]), as_int(name, value[1])
