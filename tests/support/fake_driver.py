"""A stand-in for the CUDA driver API, so that the package's own launch code runs without a GPU."""

import ctypes
import threading
from functools import cache
from types import SimpleNamespace

from mmkernels.runtime import gpu, nvrtc

STREAM = 1234


class FakeDriver:
    def __init__(self):
        self._thread = threading.local()

    @property
    def contexts(self):
        """Each thread has a stack of its own, as in CUDA."""
        return vars(self._thread).setdefault("contexts", [])

    def cuDeviceGet(self, index):
        return 0, index

    def cuDevicePrimaryCtxRetain(self, device):
        return 0, ("context", device)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, self.contexts.pop()

    def cuModuleLoadData(self, image):
        assert len(self.contexts) == 1
        return 0, image

    def cuModuleGetFunction(self, module, name):
        return 0, (module, name.decode())

    def cuFuncSetAttribute(self, function, attribute, shared_bytes):
        assert shared_bytes <= 227 * 1024
        return (0,)

    def cuTensorMapEncodeTiled(self, kind, rank, address, sizes, strides, box, *_):
        """With the driver's own conditions, into the TensorMap of cuda_host/hopper.h."""
        assert len(self.contexts) == 1
        sizes, strides, box = ([int(value) for value in values] for values in (sizes, strides, box))
        assert not any(value % 16 for value in (address, *strides))
        assert all(0 < size <= 256 for size in box)
        words = (ctypes.c_uint64 * 16)(address, *sizes, *strides, *box)
        return 0, SimpleNamespace(getPtr=lambda: words)

    def cuLaunchKernel(self, function, blocks, rows, layers, across, down, deep, shared, stream, parameters, extra):
        assert len(self.contexts) == 1
        assert (rows, layers, deep, stream, extra) == (1, 1, 1, STREAM, 0)
        assert 0 < blocks < 2**31
        assert 0 < across * down <= 1024
        self.run(*function, blocks, (across, down), shared, parameters)
        return (0,)


def install_driver(monkeypatch, driver):
    monkeypatch.setattr(nvrtc, "driver", driver)
    monkeypatch.setattr(gpu, "current_stream", lambda device: STREAM)
    for name in ("_context", "_function", "_tensor_map"):
        monkeypatch.setattr(nvrtc, name, cache(getattr(nvrtc, name).__wrapped__))
