"""The null GPU: a preloaded stand-in for the CUDA runtime, the driver and cuBLAS, whose kernels do nothing.

The real `torch.cuda` (allocator, streams, capture), Triton's launchers, cuda-bindings and Inductor run on it. It shows
launch errors, launches, synchronisations, memory held and the host's time. It gives no values and no device time.

    python -m tests.null_gpu -m pytest tests/null_gpu/test_ops.py
    NULL_SM=75 NULL_DEVICES=2 python -m tests.null_gpu -m mmkernels info

The test files in this folder are collected only there; tests/gpu/test_null_gpu.py runs each of them.
"""

import ctypes
import os
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

IS_ACTIVE = "NULL_GPU" in os.environ
_COUNTERS = {
    "torch_launches": "n_launch",  # copies and fills too
    "driver_launches": "n_driver_launch",  # Triton's and NVRTC's kernels
    "products": "n_gemm",
    "graph_launches": "n_graph_launch",
    "synchronisations": "n_sync",
    "captures": "n_capture",
    "illegal_in_capture": "n_illegal",
}
_OnLaunch = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_uint, ctypes.c_size_t, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p)
)


class Launch(NamedTuple):
    name: str
    blocks: int
    stream: int
    device: int
    first_word: int  # of the first parameter, which in our kernels is an address


@dataclass
class Counts:
    torch_launches: int = 0
    driver_launches: int = 0
    products: int = 0
    graph_launches: int = 0
    synchronisations: int = 0
    captures: int = 0
    illegal_in_capture: int = 0
    kernels: list[Launch] = field(default_factory=list)  # the driver's launches

    @property
    def launches(self):
        return self.torch_launches + self.driver_launches + self.products + self.graph_launches

    @property
    def names(self):
        return [launch.name for launch in self.kernels]


def totals():
    """The counts since the process began."""
    library = ctypes.CDLL("libcuda.so.1")
    return Counts(**{name: ctypes.c_long.in_dll(library, symbol).value for name, symbol in _COUNTERS.items()})


@contextmanager
def count():
    """What all threads do within the block. The counts are filled in at its end."""
    counts, before = Counts(), totals()

    @_OnLaunch
    def on_launch(name, blocks, stream, device, parameters):
        first_word = ctypes.c_size_t.from_address(parameters[0]).value
        counts.kernels.append(Launch(name.decode(), blocks, stream, device, first_word))

    hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch")
    previous, hook.value = hook.value, ctypes.cast(on_launch, ctypes.c_void_p).value
    try:
        yield counts
    finally:
        hook.value, after = previous, totals()
        for name in _COUNTERS:
            setattr(counts, name, getattr(after, name) - getattr(before, name))
