"""Device queries and Triton launches. Tests without a GPU replace the queries."""

from collections.abc import Callable
from contextvars import copy_context
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mmkernels.runtime import launches, private_torch

if TYPE_CHECKING:
    from mmkernels.runtime.triton_launch import Kernel

_kernels: dict[Callable[..., None], "Kernel"] = {}


@cache
def architecture(device: torch.device) -> int:
    """The compute capability, as in sm_90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def current_stream(device: torch.device) -> int:
    return private_torch.current_stream(device.index)


def arithmetic(dtype: torch.dtype) -> str:
    """How matrix products in this type are done: "half", "tf32" or "ieee"."""
    if dtype != torch.float32:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def launch(kernel: Any, programs: int, anchor: Tensor, *args: Any, **options: Any) -> None:
    """Launch on the device of `anchor`. Grids have one dimension, since the other two end at 65,535."""
    device = anchor.device
    if not anchor.is_cuda:  # the interpreter, or a compile without a GPU
        _kernel(kernel).launch(programs, device, 0, args, options)
    elif device.index == private_torch.current_device():
        _kernel(kernel).launch(programs, device, current_stream(device), args, options)
    else:
        with torch.cuda.device(device):
            _kernel(kernel).launch(programs, device, current_stream(device), args, options)


def launch_with_descriptors(kernel: Any, programs: int, anchor: Tensor, *args: Any, **options: Any) -> None:
    """For a kernel that makes TMA descriptors, which need memory. The caller's Triton allocator is kept."""
    from triton import set_allocator

    context = copy_context()
    context.run(set_allocator, lambda size, alignment, stream: anchor.new_empty(size, dtype=torch.uint8))
    context.run(launch, kernel, programs, anchor, *args, **options)


def depends_on_more() -> None:
    """Called by a launcher whose launches follow from more than its arguments' layouts, so it is never replayed."""
    launches.thread.watch.depends_on_more()


def _kernel(kernel: Any) -> "Kernel":
    known = _kernels.get(kernel.fn)  # hashing the kernel itself takes a lock
    if known is None:
        from mmkernels.runtime.triton_launch import Kernel

        known = _kernels.setdefault(kernel.fn, Kernel(kernel))
    return known


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def contiguous(*args: Any) -> tuple[Any, ...]:
    return tuple(arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
