"""Compiles the CUDA C++ kernels at first use and launches them through the driver API."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from cuda import pathfinder
from cuda.bindings import driver, nvrtc
from cuda.bindings.driver import (
    CUfunction_attribute,
    CUtensorMapDataType,
    CUtensorMapFloatOOBfill,
    CUtensorMapInterleave,
    CUtensorMapL2promotion,
    CUtensorMapSwizzle,
    cuuint32_t,
    cuuint64_t,
)
from torch import Tensor

from mmkernels.runtime import gpu, launches, native

SOURCES = native.FOLDER / "cuda"
_MAP_BYTES, _BOX_COLUMNS = 128, 64


def _checked(result: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then the value if there is one."""
    if result[0] != 0:
        raise RuntimeError(f"a CUDA call failed with {result[0]!r}")
    return result[-1]


@cache
def compile_cubin(source: str, defines: tuple[str, ...], architecture: int) -> bytes:
    headers = pathfinder.find_nvidia_header_directory("cudart")
    if headers is None:
        raise RuntimeError("cuda_bf16.h was not found; install the CUDA runtime: pip install 'cuda-toolkit[cudart]'")
    target = "sm_90a" if architecture == 90 else f"sm_{architecture}"  # the "a" adds wgmma
    options = [f"--gpu-architecture={target}", "--std=c++17", f"-I{headers}", f"-I{SOURCES}"]
    options += [f"-D{define}" for define in defines]
    program = _checked(nvrtc.nvrtcCreateProgram((SOURCES / source).read_bytes(), source.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != 0:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC could not compile {source}:\n{log.decode()}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _context(device: torch.device) -> Any:
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))


@cache
def _function(source: str, defines: tuple[str, ...], name: str, device: torch.device, shared_bytes: int) -> Any:
    _checked(driver.cuCtxPushCurrent(_context(device)))
    try:
        module = _checked(driver.cuModuleLoadData(compile_cubin(source, defines, gpu.architecture(device))))
        function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
        return function
    finally:
        driver.cuCtxPopCurrent()


@cache
def _variant(source: str, defines: tuple[str, ...], name: str, device: torch.device) -> launches.Variant:
    return launches.Variant(f"{name}{defines}")


class _Boxes(NamedTuple):
    """How TMA reads a 16-bit tensor of four dimensions: some rows of 64 columns at a time, swizzled."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    rows: int


@lru_cache(4096)  # torch's allocator hands out the same addresses again and again
def _tensor_map(address: int, boxes: _Boxes) -> bytes:
    encoded = driver.cuTensorMapEncodeTiled(
        CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4,
        address,
        [cuuint64_t(size) for size in reversed(boxes.shape)],
        [cuuint64_t(2 * stride) for stride in reversed(boxes.strides[:3])],
        [cuuint32_t(size) for size in (_BOX_COLUMNS, boxes.rows, 1, 1)],
        [cuuint32_t(1)] * 4,
        CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(encoded).getPtr(), _MAP_BYTES)


def _pack_with_maps(boxes: tuple[_Boxes, ...], pack_others: Callable[..., bytes], *addresses: int) -> bytes:
    return b"".join(map(_tensor_map, addresses, boxes)) + pack_others(*addresses[len(boxes) :])


def launch(
    source: str,
    defines: tuple[str, ...],
    name: str,
    blocks: int,
    threads: tuple[int, int],
    tensors: tuple[Tensor, ...],
    fields: bytes,
    box_rows: tuple[int, ...] = (),
    shared_bytes: int = 0,
) -> None:
    """Run a kernel on torch's current stream. It takes one struct: the addresses of `tensors`, and then `fields`.

    The first tensors come as TMA's maps instead, one for each of `box_rows`.
    """
    device, watch = tensors[0].device, launches.thread.watch
    if not watch.admits(_variant(source, defines, name, device)):
        return
    pack: Callable[..., bytes] = struct.Struct(f"={len(tensors) - len(box_rows)}Q").pack
    if box_rows:
        boxes = tuple(_Boxes(tuple(x.shape), x.stride(), rows) for x, rows in zip(tensors, box_rows, strict=False))
        pack, fields = partial(_pack_with_maps, boxes, pack), fields + bytes(_MAP_BYTES)  # a map pads its struct
    function = _function(source, defines, name, device, shared_bytes)
    start = partial(_start, _context(device), function, (blocks, 1, 1, *threads, 1, shared_bytes), pack, fields)
    stream = launches.Stream(gpu.current_stream(device))
    start(int(stream), *[tensor.data_ptr() for tensor in tensors])
    watch.saw(start, (stream, *tensors))


def _start(
    context: Any,
    function: Any,
    sizes: tuple[int, ...],
    pack: Callable[..., bytes],
    fields: bytes,
    stream: int,
    *addresses: int,
) -> None:
    # Pushing the context serves threads that have none yet, and leaves the caller's device as it was.
    _checked(driver.cuCtxPushCurrent(context))
    try:
        parameters = ctypes.c_char_p(pack(*addresses) + fields)  # an array of one pointer
        _checked(driver.cuLaunchKernel(function, *sizes, stream, ctypes.addressof(parameters), 0))
    finally:
        driver.cuCtxPopCurrent()
