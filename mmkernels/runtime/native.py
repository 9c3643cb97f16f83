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
    _kernels = _C.open_kernels(str(folder / f"libkernels_{name}.so"), str(libtorch), Tensor.__dlpack_c_exchange_api__)
    instruction_set = name


def wants_huge_pages(tensor: Tensor) -> bool:
    """malloc often maps such a block afresh, and faulting it in by 4 KB pages takes longer than most kernels run."""
    return tensor.is_cpu and tensor.nbytes >= 2**21


def with_huge_pages(tensor: Tensor) -> Tensor:
    from mmkernels._native import _C

    _C.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def call(kernel: str, *args: Any) -> None:
    """Run a kernel. An input whose strides it can't read is copied."""
    _kernels[kernel](*args)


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
