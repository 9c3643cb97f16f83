"""Replays a tower's inference as a CUDA graph. With few views, launching its kernels takes longer than running them.

A graph holds addresses and skips Python. So it serves only while every module, setting and address is as it was when
the graph was made, and no hook would run. A tower that reads values back can't be captured whole; its layers then are.
"""

import threading
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from mmkernels.hf.core import state
from mmkernels.hf.core.hooks import has_foreign_hooks
from mmkernels.hf.core.overrides import is_library_code, is_override, override
from mmkernels.hf.core.parts import find_tower
from mmkernels.hf.core.private_transformers import is_recording_outputs
from mmkernels.hf.core.snapshot import Snapshot
from mmkernels.hf.report import Report
from mmkernels.hf.speed import attention
from mmkernels.hf.speed.graphs import Graph, Graphs
from mmkernels.ops import routes
from mmkernels.runtime import backends, tuning
from mmkernels.runtime.private_torch import MOVE_METHOD, is_compiled, pass_through, tree_flatten, tree_unflatten

DEFAULT_BUDGET = 2**30
MAX_SHAPES = 64


class _Shape(Enum):
    SEEN = auto()  # it ran eagerly once, which also compiled and checked its kernels
    EAGER = auto()  # it can't be captured, or does not fit the budget


class _TowerState:
    """Everything in a tower that a graph depends on."""

    def __init__(self, tower: nn.Module) -> None:
        self.snapshot = Snapshot(tower.modules())
        modules = self.snapshot.modules
        self.tables = [table for module in modules for table in (module._parameters, module._buffers) if table]
        tensors = self._tensors()
        self.is_replayable = (
            all(map(_is_stock, modules))
            and not any(map(has_foreign_hooks, modules[1:]))
            and {type(tensor) for tensor in tensors} <= {nn.Parameter, Tensor}
            and len({tensor.device for tensor in tensors}) == 1
        )
        self.addresses = self._addresses()

    def _tensors(self) -> list[Tensor]:
        return [tensor for table in self.tables for tensor in table.values() if tensor is not None]

    def _addresses(self) -> list[int]:
        return [tensor.data_ptr() if type(tensor) in (nn.Parameter, Tensor) else 0 for tensor in self._tensors()]

    def is_current(self) -> bool:
        return self.snapshot.is_current() and self._addresses() == self.addresses


def _is_stock(module: nn.Module) -> bool:
    own_forward = vars(module).get("forward")
    is_own = is_library_code(type(module).forward) and (own_forward is None or is_override(own_forward))
    return is_own and not module.training and not is_compiled(module)


def _modes() -> tuple[object, ...]:
    """The process's settings that choose a kernel."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision,
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        tuning.generation,
    )


class Replayer:
    """One model's graphs. A shape runs eagerly the first time, and is captured the second time."""

    def __init__(self, tower: nn.Module, budget: int) -> None:
        self.tower, self.budget, self.lock = tower, budget, threading.RLock()
        self.release()

    def __reduce__(self) -> tuple[object, ...]:
        return Replayer, (self.tower, self.budget)  # a copy of the model has other addresses

    def release(self) -> None:
        with self.lock:
            self.state: _TowerState | None = None
            self.graphs: Graphs | None = None
            self.shapes: dict[object, Graph | _Shape] = {}

    def _is_usable(self) -> bool:
        if self.state is None or not self.state.is_current():
            self.release()
            self.state = _TowerState(self.tower)
        return self.state.is_replayable

    def run(self, module: nn.Module, function: Callable[..., object], *args: object) -> object:
        """``function(*args)``, which is the forward of `module`, the tower or a part of it."""
        leaves, structure = tree_flatten(args)
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
        if any(type(tensor) is not Tensor or tensor.device != inputs[0].device for tensor in inputs):
            return function(*args)
        if not all(isinstance(other, (bool, int, float, str, type(None))) for other in others):
            return function(*args)
        key = (
            module,
            structure,
            *[(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves],
            _modes(),
        )

        def on_static(static: list[Tensor]) -> object:
            rest = iter(static)
            arguments = tree_unflatten([next(rest) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)
            # Autocast's cache would hand the graph casts of weights that are freed when the caller's block ends.
            is_on, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
            with torch.autocast(Graphs.device_type, dtype, is_on, cache_enabled=False):
                return function(*arguments)

        with self.lock:
            known = self.shapes.get(key) if self._is_usable() else _Shape.EAGER
            if known is _Shape.SEEN and Graphs.may_capture():
                known = self.shapes[key] = self._capture(on_static, inputs)
            if isinstance(known, Graph) and self.graphs is not None:
                return self.graphs.replay(known, inputs)
            if known is None and len(self.shapes) < MAX_SHAPES:
                self.shapes[key] = _Shape.SEEN
        if known is _Shape.EAGER:
            return function(*args)
        _inside.is_candidate = True
        try:
            return function(*args)
        finally:
            _inside.is_candidate = False

    def _capture(self, function: Callable[[list[Tensor]], object], inputs: list[Tensor]) -> Graph | _Shape:
        self.graphs = self.graphs or Graphs(inputs[0].device)
        try:
            graph = self.graphs.capture(function, inputs)
            if self.graphs.held_bytes <= self.budget:
                return graph
        except Exception:  # a fault of the model's own shows again in the eager call
            pass
        # A pool gives memory back only as a whole. The other shapes are captured again when they next come.
        self.graphs = None
        self.shapes = {key: _Shape.SEEN if isinstance(known, Graph) else known for key, known in self.shapes.items()}
        return _Shape.EAGER


class _Inside(threading.local):
    is_candidate = False  # the tower that is running eagerly may yet be captured whole, so its layers need not be


_inside = _Inside()


def may_replay(module: nn.Module, x: object) -> bool:
    return (
        isinstance(x, Tensor)
        and x.device.type == Graphs.device_type
        and x.numel() > 0
        and not (torch.is_grad_enabled() or backends.traces or _inside.is_candidate or Graphs.is_capturing())
        and attention.collector.scores is None
        and backends.use_kernels(x)
        and not is_recording_outputs()
        and routes.replay_wins(type(module).__name__, x)
    )


@pass_through
def _forward(module: nn.Module, stock: Callable[..., Any], replayer: Replayer, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return stock(*args, **kwargs)
    if not may_replay(module, next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)):
        return stock(*args, **kwargs)

    def run(prefix: Tensor | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        return state.call_with_prefix(prefix, stock, *args, **kwargs)

    return replayer.run(module, run, state.current_prefix(), args, kwargs)


def _move(
    tower: nn.Module, stock: Callable[..., nn.Module], replayer: Replayer, /, *args: Any, **kwargs: Any
) -> nn.Module:
    replayer.release()
    return stock(*args, **kwargs)


def install(model: nn.Module, budget: bool | int, report: Report) -> None:
    if (tower := find_tower(model)) is None:
        report.notes.append("no CUDA graphs: the model has no vision tower")
        return
    replayer = Replayer(tower, DEFAULT_BUDGET if budget is True else budget)
    encoders = [part for part in tower.children() if any(isinstance(child, nn.ModuleList) for child in part.children())]
    for module in (tower, *encoders):
        override(module, "forward", _forward, replayer)
    override(tower, MOVE_METHOD, _move, replayer)
    report.changes.append(f"CUDA graphs for the tower's inference, in at most {replayer.budget / 2**20:,.0f} MiB")
