"""Device queries and Triton launches. Tests without a GPU replace the queries."""

from contextvars import copy_context
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mmkernels.runtime import backends, tuning


@cache
def architecture(device: torch.device) -> int:
    """The compute capability, as in sm_90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)  # the public call builds a Stream object each time


def arithmetic(dtype: torch.dtype) -> str:
    """How matrix products in this type are done: "half", "tf32" or "ieee"."""
    if dtype != torch.float32:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def tiles(kernel: str, tensor: Tensor, *shape_class: str) -> dict[str, Any]:
    """The tile sizes and launch options for a matrix kernel, as keyword arguments."""
    kind = arithmetic(tensor.dtype)
    config = tuning.lookup(architecture(tensor.device), "/".join((kernel, kind, *shape_class)))
    return {**config, "PRECISION": "ieee" if kind == "ieee" else "tf32"}


def prefers_library(name: str, tensor: Tensor, shape_class: str) -> bool:
    """Whether the tables send this call to cuDNN or cuBLAS."""
    return (
        not tensor.is_cpu
        and backends.use_kernels(tensor)
        and _library_entry(name, tensor.device, tensor.dtype, shape_class)
    )


def _library_entry(name: str, device: torch.device, dtype: torch.dtype, shape_class: str) -> bool:
    if device.type == "cuda" and not torch.cuda.is_initialized():  # a fake tensor's
        return False
    return tuning.lookup(architecture(device), f"{name}/{arithmetic(dtype)}/{shape_class}")["library"]


# What torch.compiler.assume_constant_result does, without loading the compiler.
vars(_library_entry)["_dynamo_marked_constant"] = True


def rows_class(tokens: Tensor) -> str:
    """Small tiles keep every multiprocessor busy when `tokens`, [B, T, C], has few rows."""
    return "many" if tokens.shape[0] * tokens.shape[1] > 512 else "few"


def launch(kernel: Any, programs: int, anchor: Tensor, *args: Any, **options: Any) -> None:
    """Launch on the device of `anchor`. Grids have one dimension, since the other two end at 65,535."""
    with torch.cuda.device(anchor.get_device()):
        kernel[(programs,)](*args, **options)


def launch_with_descriptors(kernel: Any, programs: int, anchor: Tensor, *args: Any, **options: Any) -> None:
    """For a kernel that makes TMA descriptors, which need memory. The caller's Triton allocator is kept."""
    from triton import set_allocator

    context = copy_context()
    context.run(set_allocator, lambda size, alignment, stream: anchor.new_empty(size, dtype=torch.uint8))
    context.run(launch, kernel, programs, anchor, *args, **options)


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def contiguous(*args: Any) -> tuple[Any, ...]:
    return tuple(arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
