"""Compiles the CUDA C++ kernels at first use and launches them through the driver API."""

import ctypes
from functools import cache
from typing import Any

import torch
from cuda import pathfinder
from cuda.bindings import driver, nvrtc

from mmkernels.runtime import gpu, native

SOURCES = native.FOLDER / "cuda"


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != 0:
        raise RuntimeError(f"a CUDA call failed with {status!r}")
    return values[0] if values else None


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
    module = _checked(driver.cuModuleLoadData(compile_cubin(source, defines, gpu.architecture(device))))
    return _checked(driver.cuModuleGetFunction(module, name.encode()))


def launch(
    source: str,
    defines: tuple[str, ...],
    name: str,
    device: torch.device,
    blocks: int,
    threads: tuple[int, int],
    argument: bytes,
) -> None:
    """Run a kernel that takes one struct, on torch's current stream for `device`."""
    parameters = ctypes.c_char_p(argument)  # an array of one pointer
    # Pushing the context serves threads that have none yet, and leaves the caller's device as it was.
    _checked(driver.cuCtxPushCurrent(_context(device)))
    try:
        function, stream = _function(source, defines, name, device), gpu.current_stream(device)
        _checked(driver.cuLaunchKernel(function, blocks, 1, 1, *threads, 1, 0, stream, ctypes.addressof(parameters), 0))
    finally:
        driver.cuCtxPopCurrent()
