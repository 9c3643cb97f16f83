"""Compiles the CUDA C++ kernels at first use and launches them through the driver API."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from cuda import pathfinder
from cuda.bindings import driver, nvrtc
from torch import Tensor

from mmkernels.runtime import gpu, launches, native

SOURCES = native.FOLDER / "cuda"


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
    options = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", f"-I{headers}", f"-I{SOURCES}"]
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
def _function(source: str, defines: tuple[str, ...], name: str, device: torch.device) -> Any:
    _checked(driver.cuCtxPushCurrent(_context(device)))
    try:
        module = _checked(driver.cuModuleLoadData(compile_cubin(source, defines, gpu.architecture(device))))
        return _checked(driver.cuModuleGetFunction(module, name.encode()))
    finally:
        driver.cuCtxPopCurrent()


@cache
def _variant(source: str, defines: tuple[str, ...], name: str, device: torch.device) -> launches.Variant:
    return launches.Variant(f"{name}{defines}")


def launch(
    source: str,
    defines: tuple[str, ...],
    name: str,
    blocks: int,
    threads: tuple[int, int],
    tensors: tuple[Tensor, ...],
    fields: bytes,
) -> None:
    """Run a kernel on torch's current stream. It takes one struct: the addresses of `tensors`, and then `fields`."""
    device, watch = tensors[0].device, launches.thread.watch
    if not watch.admits(_variant(source, defines, name, device)):
        return
    pack = struct.Struct(f"={len(tensors)}Q").pack
    start = partial(_start, _context(device), _function(source, defines, name, device), blocks, threads, pack, fields)
    stream = launches.Stream(gpu.current_stream(device))
    start(int(stream), *[tensor.data_ptr() for tensor in tensors])
    watch.saw(start, (stream, *tensors))


def _start(
    context: Any,
    function: Any,
    blocks: int,
    threads: tuple[int, int],
    pack: Callable[..., bytes],
    fields: bytes,
    stream: int,
    *addresses: int,
) -> None:
    parameters = ctypes.c_char_p(pack(*addresses) + fields)  # an array of one pointer
    # Pushing the context serves threads that have none yet, and leaves the caller's device as it was.
    _checked(driver.cuCtxPushCurrent(context))
    try:
        _checked(driver.cuLaunchKernel(function, blocks, 1, 1, *threads, 1, 0, stream, ctypes.addressof(parameters), 0))
    finally:
        driver.cuCtxPopCurrent()
