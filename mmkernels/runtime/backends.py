"""Chooses between the fused kernels and plain PyTorch, and records what ran."""

import os
import shutil
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor

from mmkernels.runtime import native, private_torch
from mmkernels.runtime.listeners import listening

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MODULES = {"cpu": "cpu", "cuda": "gpu"}  # device type -> the module that implements an op there
_gpu_obstacles: dict[int | None, str] = {}  # by device index; empty for none


class _Choice(threading.local):
    def __init__(self) -> None:
        self.reference = False


choice = _Choice()
traces: list[Counter[tuple[str, str]]] = []


@contextmanager
def backend(name: str) -> Iterator[None]:
    """In this thread, run the fused kernels (``"fused"``, the default) or plain PyTorch (``"reference"``)."""
    if name not in ("fused", "reference"):
        raise ValueError(f"backend must be 'fused' or 'reference', got {name!r}")
    previous, choice.reference = choice.reference, name == "reference"
    try:
        # Backward stays on this thread, so that a checkpointed forward is redone on the same back end.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        choice.reference = previous


def obstacle(device: torch.device) -> str | None:
    """Why no kernel can run on this device, or None if they can."""
    kind = device.type
    if kind == "cuda":
        return _gpu_obstacle(device.index) or None
    if kind != "cpu":
        return f"there are no kernels for {kind} devices"
    return None if native.instruction_set is not None else f"the C++ extension did not load ({native.load_error})"


def _gpu_obstacle(index: int | None) -> str:
    found = _gpu_obstacles.get(index)
    if found is None:
        found = _missing_package()
        if not found and torch.cuda.is_available():  # fake CUDA tensors exist without a device to ask
            if index is None:
                return _gpu_obstacle(torch.cuda.current_device())
            found = _old_card(index) or _missing_launcher()
        _gpu_obstacles[index] = found
    return found


# What torch.compiler.assume_constant_result does, without loading the compiler.
vars(_gpu_obstacle)["_dynamo_marked_constant"] = True


def _missing_package() -> str:
    if torch.version.hip is not None:
        return "the kernels are for NVIDIA's cards, and this build of torch is for ROCm"
    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    for module, package in (("triton", "triton"), ("cuda", "cuda-python")):
        if find_spec(module) is None:
            return f"{package} is not installed"
    return ""


def _old_card(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    return "" if major >= 8 else f"the kernels need sm_80 or later, and this card is sm_{major}{minor}"


def _missing_launcher() -> str:
    """Triton launches through a C module that it builds on the user's machine."""
    try:
        import triton

        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not triton.knobs.build.impl and not any(map(shutil.which, compilers)):
            return f"Triton needs a C compiler, and {' or '.join(compilers)} was not found"
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # such as a missing Python.h or libcuda.so
        return f"Triton could not build its launcher ({type(error).__name__}: {error})"
    return ""


def has_kernels(device: torch.device) -> bool:
    return obstacle(device) is None


def use_kernels(tensor: Tensor) -> bool:
    return (
        not choice.reference
        and tensor.dtype is not torch.float64
        and (not _gpu_obstacle(tensor.get_device()) if tensor.is_cuda else has_kernels(tensor.device))
        # A custom op would drop forward-mode tangents silently, and torch.func cannot transform it.
        and not private_torch.is_transformed()
    )


@contextmanager
def trace() -> Iterator[Counter[tuple[str, str]]]:
    """Count the ops that run in any thread, by ``(op, back end)``."""
    with listening(traces, Counter()) as counts:
        yield counts


def record(op: str, back_end: str) -> None:
    for counts in traces:
        counts[op, back_end] += 1


def is_left_to_inductor(tensor: Tensor, elements: int = 2**14) -> bool:
    """Whether the tensor is so small that compiled PyTorch is done before an op is called. This adds no guard."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(tensor.numel() < elements)
