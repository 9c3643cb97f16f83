"""Whether a patched layer takes our kernel or the vendor's. Only a measurement moves a call off its default.

An entry's ``"library"`` is true where the vendor's kernel, or the plain eager call, is the one to take. The tuner
writes an entry for about the shape that it timed: each size is rounded up to a power of two.

Under torch.compile an answer is a constant and adds no guard, so a call with a dynamic size keeps the default.
"""

from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mmkernels.ops import tiles
from mmkernels.runtime import backends, gpu, tuning
from mmkernels.runtime.casts import autocast_dtype
from mmkernels.runtime.listeners import listening


class Question(NamedTuple):
    """One call of a patched layer, as the tuner hears of it."""

    route: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    widths: tuple[int, ...]
    key: str


class _Known:
    """What the tables say for one device, until they change."""

    def __init__(self, device: torch.device) -> None:
        self.generation = tuning.generation
        self.tables = []
        if device.type != "cpu" and backends.has_kernels(device):
            self.tables = tuning.measured_routes(gpu.architecture(device), tuning.card_name(device))
        self.entries: dict[tuple[object, ...], tuning.Config | None] = {}


_known: dict[torch.device, _Known] = {}
_listeners: list[list[Question]] = []
_MAX_REMEMBERED = 4096


def attention_wins(q: Tensor, masked: bool, trains: bool) -> bool:
    """Whether our attention beats SDPA on `q`, ``[B, heads, S, D]``; if it `trains`, forward and backward together."""
    if _is_unmeasured(q):
        return False
    entry = _entry(attention_route(masked, trains), q, ())
    return entry is not None and not entry["library"]


def dense_qkv_wins(x: Tensor, widths: tuple[int, ...], trains: bool) -> bool:
    """Whether `dense_qkv` beats three cuBLAS calls on `x`, ``[B, T, K]``, for outputs of these `widths`."""
    if _is_unmeasured(x):
        return False
    entry = _entry("dense_qkv_training" if trains else "dense_qkv", x, tuple(widths))
    return entry is not None and not entry["library"]


def runs_for_cublas(x: Tensor, widths: tuple[int, ...], trains: bool) -> int:
    """Up to how many runs of one modality a cuBLAS call for each beats the routed kernel; 0 if it never does."""
    if _is_unmeasured(x):
        return 0
    entry = _entry("routed_runs_training" if trains else "routed_runs", x, tuple(widths))
    return entry.get("runs", 0) if entry is not None and entry["library"] else 0


def replay_wins(tower_name: str, x: Tensor) -> bool:
    """Whether to replay this tower as a CUDA graph on its input `x`. It is, unless that was measured to lose."""
    if _is_unmeasured(x):
        return True
    entry = _entry(f"replay/{tower_name}", x, ())
    return entry is None or not entry["library"]


def listen() -> AbstractContextManager[list[Question]]:
    """Collect the questions that any thread asks in eager mode."""
    return listening(_listeners, [])


def attention_route(masked: bool, trains: bool) -> str:
    return ("masked_attention" if masked else "attention") + ("_training" if trains else "_inference")


def key_of(route: str, shape: tuple[int, ...], dtype: torch.dtype, widths: tuple[int, ...]) -> str:
    classes: tiles.ShapeClass
    if "attention" in route:
        batch, heads, length, head_dim = shape
        sizes = f"tokens{gpu.power_of_two(length)}", f"heads{gpu.power_of_two(batch * heads)}"
        classes = (head_dim, *sizes, "peeled" if tiles.peeled_tokens(length, None) else "whole")
    elif route.startswith("replay"):
        classes = (f"elements{gpu.power_of_two(torch.Size(shape).numel())}",)
    else:
        classes = tiles.product_class(shape[0] * shape[1], shape[2], sum(widths))
    return tiles.key_of(route, dtype, classes)


def _is_unmeasured(x: Tensor) -> bool:
    """The short way out, for the usual case that no table has a route."""
    if is_compiling():
        return False
    known = _known.get(x.device)
    return known is not None and known.generation == tuning.generation and not known.tables and not _listeners


def _entry(route: str, x: Tensor, widths: tuple[int, ...]) -> tuning.Config | None:
    shape = tuple(x.shape)
    dtype = x.dtype if x.dtype == torch.float64 else autocast_dtype(x) or x.dtype
    if is_compiling():
        from torch.fx.experimental.symbolic_shapes import has_static_value

        if not all([has_static_value(size) for size in (*shape, *widths)]):  # noqa: C419
            return None
        shape, widths = tuple([int(size) for size in shape]), tuple([int(size) for size in widths])
    else:
        for questions in _listeners:
            questions.append(Question(route, shape, dtype, widths, key_of(route, shape, dtype, widths)))
    entry = _measured(x.device, route, shape, dtype, widths)
    return entry if entry is not None and backends.use_kernels(x) else None


def _measured(
    device: torch.device, route: str, shape: tuple[int, ...], dtype: torch.dtype, widths: tuple[int, ...]
) -> tuning.Config | None:
    if device.type == "cuda" and not torch.cuda.is_initialized():  # a fake tensor's
        return None
    known = _known.get(device)
    if known is None or known.generation != tuning.generation or len(known.entries) > _MAX_REMEMBERED:
        known = _known[device] = _Known(device)
    question = (route, shape, gpu.arithmetic(dtype), widths)
    if question not in known.entries:
        known.entries[question] = tuning.find(known.tables, key_of(route, shape, dtype, widths))
    return known.entries[question]


# What torch.compiler.assume_constant_result does, without loading the compiler.
vars(_measured)["_dynamo_marked_constant"] = True
