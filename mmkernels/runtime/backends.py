"""Chooses between the fused kernels and plain PyTorch, and records what ran."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor

from mmkernels.runtime import native

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _gpu_obstacle() -> str | None:
    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    for module, package in (("triton", "triton"), ("cuda", "cuda-python")):
        if find_spec(module) is None:
            return f"{package} is not installed"
    return None


GPU_OBSTACLE = _gpu_obstacle()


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


def has_kernels(device: torch.device) -> bool:
    if device.type == "cpu":
        return native.instruction_set is not None
    if device.type != "cuda" or GPU_OBSTACLE is not None:
        return False
    # Fake CUDA tensors exist without a device to ask.
    return not torch.cuda.is_initialized() or torch.cuda.get_device_properties(device).major >= 8


def use_kernels(tensor: Tensor) -> bool:
    return (
        not choice.reference
        and tensor.dtype != torch.float64
        and has_kernels(tensor.device)
        # A custom op would drop forward-mode tangents silently, and torch.func cannot transform it.
        and torch.autograd.forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
    )


@contextmanager
def trace() -> Iterator[Counter[tuple[str, str]]]:
    """Count the ops that run in any thread, by ``(op, back end)``."""
    counts: Counter[tuple[str, str]] = Counter()
    traces.append(counts)
    try:
        yield counts
    finally:
        traces[:] = [other for other in traces if other is not counts]


def record(op: str, back_end: str) -> None:
    for counts in traces:
        counts[op, back_end] += 1


def is_left_to_inductor(tensor: Tensor) -> bool:
    """Whether the tensor is so small that compiled PyTorch is done before an op is called. This adds no guard."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(tensor.numel() < 2**14)
