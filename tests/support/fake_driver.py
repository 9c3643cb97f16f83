"""A stand-in for the CUDA driver API, so that the package's own launch code runs without a GPU."""

import threading
from functools import cache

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

    def cuLaunchKernel(self, function, blocks, rows, layers, across, down, deep, shared, stream, parameters, extra):
        assert len(self.contexts) == 1
        assert (rows, layers, deep, shared, stream, extra) == (1, 1, 1, 0, STREAM, 0)
        assert 0 < blocks < 2**31
        assert 0 < across * down <= 1024
        self.run(*function, blocks, (across, down), parameters)
        return (0,)


def install_driver(monkeypatch, driver):
    monkeypatch.setattr(nvrtc, "driver", driver)
    monkeypatch.setattr(gpu, "current_stream", lambda device: STREAM)
    for name in ("_context", "_function"):
        monkeypatch.setattr(nvrtc, name, cache(getattr(nvrtc, name).__wrapped__))
