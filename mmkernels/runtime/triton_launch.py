"""Launches Triton kernels without Triton's lookup. All use of its private API is here."""

import copy
import zlib
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.compiler import BaseBackend
from triton.runtime.jit import create_function_from_signature

from mmkernels.runtime import launches

_KNOBS = triton.knobs.runtime


def is_hooked() -> bool:
    """Whether a profiler listens to Triton's launches. A hook is a chain of functions, one function, or None."""
    enter, leave = _KNOBS.launch_enter_hook, _KNOBS.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


class Kernel:
    """A Triton kernel and its variants."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        jit = kernel if isinstance(kernel, triton.JITFunction) else triton.JITFunction(kernel.fn, **kernel.kwargs)
        self.bind = create_function_from_signature(jit.signature, jit.params, BaseBackend)
        self.name = f"{kernel.fn.__name__} {zlib.crc32(jit.src.encode()):08x}"
        self.variants: dict[tuple[Any, ...], launches.Variant] = {}

    def launch(
        self, programs: int, device: torch.device, stream: int, args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        bound, specialization, rest = self.bind(*args, **options)
        key = (device, *specialization, *rest.items())
        variant, watch = self.variants.get(key), launches.thread.watch
        if variant is None:
            variant = self.variants.setdefault(key, launches.Variant(f"{self.name} {key[1:]}"))
        if not watch.admits(variant):
            return
        compiled = variant.compiled
        if compiled is None or self.kernel.pre_run_hooks or is_hooked():
            variant.compiled = self.kernel[(programs,)](*args, **options)  # None in the interpreter
            return watch.depends_on_more()
        start = _reporting(compiled.run, watch) if watch.records else compiled.run
        without_hooks = (compiled.function, compiled.packed_metadata, None, None, None)
        start(programs, 1, 1, launches.Stream(stream), *without_hooks, *bound.values())


def _reporting(launcher: Any, watch: launches.Watch) -> Callable[..., None]:
    """A twin of Triton's launcher that reports its call into C, scratch memory included. A replay makes only that."""
    if not hasattr(launcher, "launch"):
        watch.depends_on_more()
        return launcher

    def launch(*arguments: Any) -> None:
        launcher.launch(*arguments)
        watch.saw(launcher.launch, arguments)

    twin = copy.copy(launcher)
    twin.launch = launch
    return twin
