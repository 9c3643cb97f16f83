"""Loads the C++ kernels built for this CPU and passes tensors to them."""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FOLDER = Path(__file__).parents[1] / "_native"
_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # DType in csrc/kernels.h
_OTHER_DTYPE = 3

_kernels: dict[str, Callable[..., None]] = {}
instruction_set: str | None = None  # None if the extension did not load
load_error: str | None = None


def instruction_sets() -> list[str]:
    """The builds that this CPU can run, fastest last."""
    from mmkernels._native import _C

    return _C.instruction_sets()


def load(name: str, folder: Path = FOLDER) -> None:
    """Send all later calls to the build for this instruction set."""
    from mmkernels._native import _C

    global instruction_set, _kernels
    libtorch = Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{'dylib' if sys.platform == 'darwin' else 'so'}"
    _kernels = _C.open_kernels(str(folder / f"libkernels_{name}.so"), str(libtorch))
    instruction_set = name


def _describe(tensor: Tensor) -> tuple[Any, ...]:
    """Ends with the tensor, which keeps a copy alive during the call."""
    strides = tensor.stride()
    if strides[-1] != 1:
        tensor = tensor.contiguous()
        strides = tensor.stride()
    room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    return tensor.data_ptr(), _DTYPE_CODES.get(tensor.dtype, _OTHER_DTYPE), tensor.shape, strides, room, tensor


def prepare_output(tensor: Tensor) -> None:
    """malloc maps a block this large afresh, and faulting it in by 4 KB pages takes longer than the kernel runs."""
    if tensor.nbytes >= 2**25:
        from mmkernels._native import _C

        _C.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)


def rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def call(kernel: str, *args: Any) -> None:
    """Run a kernel. Inputs whose last dimension is not dense are copied; outputs must come with it dense."""
    _kernels[kernel](*[_describe(arg) if isinstance(arg, Tensor) else arg for arg in args])


def _load_default() -> None:
    runnable = instruction_sets()
    name = os.environ.get("MMKERNELS_CPU", runnable[-1])
    if name not in runnable:
        raise ValueError(f"MMKERNELS_CPU is {name!r}, but this CPU runs only {', '.join(runnable)}")
    load(name)


try:
    _load_default()
except ImportError as error:
    load_error = str(error)
    warnings.warn(
        f"mmkernels' C++ extension did not load ({error}), so CPU tensors take the slower reference path. "
        "Reinstalling mmkernels rebuilds it.",
        RuntimeWarning,
        stacklevel=2,
    )
