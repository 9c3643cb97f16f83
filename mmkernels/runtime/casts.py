"""The ops' rules for autocast, and for arguments of several dtypes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.runtime import backends
from mmkernels.runtime.checks import check_tensor

Cast = Callable[[torch.dtype, Sequence[Any]], Sequence[Any]]


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast lowers to on this tensor's device, or None if it is off."""
    device_type = "cuda" if tensor.is_cuda else tensor.device.type
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def can_autocast(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in backends.KERNEL_DTYPES


def cast_down(dtype: torch.dtype, args: Sequence[Any]) -> list[Any]:
    """The autocast rule of matrix products."""
    kinds = backends.KERNEL_DTYPES
    return [
        arg.to(dtype) if isinstance(arg, Tensor) and arg.dtype is not dtype and arg.dtype in kinds else arg
        for arg in args
    ]


def cast_to_widest(dtype: torch.dtype, args: Sequence[Any]) -> Sequence[Any]:
    """The autocast rule of sums."""
    return cast_down(torch.float32, args) if len({arg.dtype for arg in args if can_autocast(arg)}) > 1 else args


def mixes_dtypes(tensor: Tensor) -> bool:
    """Whether the norms and the bias convert this tensor's companions as they load. That saves a GPU its launches."""
    return not tensor.is_cpu or backends.MODULES["cpu"] == "gpu"


def dtypes_beside(tensor: Tensor) -> Sequence[torch.dtype]:
    return backends.KERNEL_DTYPES if mixes_dtypes(tensor) and can_autocast(tensor) else (tensor.dtype,)


def check_one_dtype(x: Tensor, **others: Tensor | None) -> None:
    """The public functions mix dtypes only under autocast, on every device."""
    for name, other in others.items():
        if isinstance(other, Tensor) and isinstance(x, Tensor) and other.dtype is not x.dtype and not autocast_dtype(x):
            check_tensor("x", x, x.shape)
            check_tensor(name, other, other.shape, x)
