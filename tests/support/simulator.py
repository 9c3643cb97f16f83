"""Runs the GPU implementations on CPU tensors: Triton in its interpreter, CUDA C++ compiled for the host.

The interpreter gets bfloat16 wrong and misses stray accesses, so both are patched here.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from mmkernels.runtime import backends, gpu, nvrtc, registry
from tests.support.fake_driver import FakeDriver, install_driver


def _is_bf16(handle):
    return handle.dtype.scalar == tl.bfloat16


def _widen(handle):
    if not _is_bf16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(handle):
    rounded = torch.from_numpy(np.array(handle.data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


def _patch_bfloat16(monkeypatch):
    cast, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op

    def create_dot(self, left, right, total, *_):
        # A GPU gives an element the same bits in any tile shape. BLAS does not, so sum in fp64 and round once.
        product = _widen(left).data.astype(np.float64) @ _widen(right).data.astype(np.float64)
        return TensorHandle((product + total.data).astype(np.float32), tl.float32)

    def cast_impl(self, source, target, *_):
        return _narrow(_widen(source)) if target.scalar == tl.bfloat16 else cast(self, _widen(source), target)

    def binary_op(self, left, right, op):
        assert not _is_bf16(left), "convert to fp32 before doing arithmetic"
        return binary(self, left, right, op)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast_impl)
    monkeypatch.setattr(InterpreterBuilder, "create_fp_to_fp", cast_impl)
    monkeypatch.setattr(InterpreterBuilder, "binary_op", binary_op)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)
    monkeypatch.setattr(
        InterpreterBuilder,
        "get_bf16",
        lambda self, value: _narrow(TensorHandle(np.array([value], np.float32), tl.float32)),
        raising=False,
    )


def _patch_bounds(monkeypatch):
    spans = []
    run = interpreter.GridExecutor.__call__

    def launch(self, *args, **kwargs):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.numel()]
        last = [sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) for x in tensors]
        spans[:] = [(x.data_ptr(), x.data_ptr() + n * x.element_size()) for x, n in zip(tensors, last, strict=True)]
        with np.errstate(all="ignore"):  # a GPU overflows quietly too
            return run(self, *args, **kwargs)

    def check(pointers, mask):
        active = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if active.size:
            low, high = int(active.min()), int(active.max())
            assert any(first <= low and high <= last for first, last in spans), "access outside every argument"

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def checked_load(self, pointers, mask, other, *rest, **options):
        check(pointers, mask)
        assert other is not None or mask.data.all(), "a masked load without `other` is undefined on a GPU"
        return load(self, pointers, mask, other, *rest, **options)

    def checked_store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked_store)


@cache
def _host_library(source, defines):
    host = Path(__file__).with_name("cuda_host")
    with tempfile.TemporaryDirectory() as folder:
        # The alignment sanitizer stands in for the GPU's fault on a misaligned vector access.
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wno-psabi"]
        flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        macros = [f"-D{define}" for define in (*defines, f'SOURCE="{nvrtc.SOURCES / source}"')]
        subprocess.run(["c++", *flags, f"-I{host}", *macros, host / "launch.cpp", "-o", f"{folder}/k.so"], check=True)
        return ctypes.PyDLL(f"{folder}/k.so")  # which holds the GIL, since the thread indices are globals


class HostDriver(FakeDriver):
    def run(self, module, name, blocks, threads, shared_bytes, parameters):
        library = _host_library(*module)
        library.launch.restype = ctypes.c_bool
        has_ended = library.launch(getattr(library, name), blocks, *threads, shared_bytes, ctypes.c_void_p(parameters))
        assert has_ended, f"{name} hangs"


def install(monkeypatch):
    _patch_bfloat16(monkeypatch)
    _patch_bounds(monkeypatch)
    install_driver(monkeypatch, HostDriver())
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda source, defines, architecture: (source, defines))
    monkeypatch.setattr(gpu, "architecture", lambda device: 90)
    monkeypatch.setattr(gpu, "multiprocessors", lambda device: 3)
    monkeypatch.setitem(backends.MODULES, "cpu", "gpu")
    for op in registry.OPS.values():
        for name in ("_plans", "_gpu"):
            monkeypatch.setattr(op, name, getattr(op, name))  # put back after the test
        op.forget()
