"""Replays a tower's inference as a CUDA graph. With few views, launching its kernels takes longer than running them.

A graph holds addresses and skips Python. So its key has every weight's address, it is used only while all modules are
stock and unhooked, and its outputs are copied out before the next replay can overwrite them.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from mmkernels.hf.core.overrides import has_foreign_hooks, is_override
from mmkernels.runtime import backends, gpu

MAX_VIEWS = 16  # beyond this the GPU is the bottleneck, and a graph would only hold memory
MAX_GRAPHS = 32


def may_replay(x: Any) -> bool:
    return (
        not torch.compiler.is_compiling()
        and isinstance(x, Tensor)
        and x.is_cuda
        and 0 < x.shape[0] <= MAX_VIEWS
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cuda") or backends.traces)
        and backends.use_kernels(x)
        and not torch.cuda.is_current_stream_capturing()
    )


def fingerprint(root: nn.Module) -> tuple[Any, ...] | None:
    """Everything in the modules that a graph depends on, or None if one of them may run Python that matters."""
    found: list[Any] = []
    for module in root.modules():
        own, kind = vars(module), type(module)
        if module.training or not kind.__module__.startswith(("torch.nn.", "transformers.")):
            return None
        if ("forward" in own and not is_override(own["forward"])) or has_foreign_hooks(module):
            return None
        found.append(id(module))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                if type(tensor) not in (nn.Parameter, Tensor):
                    return None
                found += (tensor.data_ptr(), tensor.dtype, tensor.stride())
    return tuple(found)


def capture(run: Callable[[], Any], device: torch.device, pool: Any) -> tuple[Any, Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            return graph, run()


class Replayer:
    """A shape runs eagerly the first time, which also compiles its kernels, and is captured the second time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.state: Any = None
        self.graphs: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, ()  # a copy of the model has other addresses

    def __call__(
        self, root: nn.Module, device: torch.device, settings: Any, function: Callable[..., Any], *args: Any
    ) -> Any:
        """`function(*args)`. `settings` is whatever else its result depends on."""
        leaves, structure = tree_flatten(args)
        modules = fingerprint(root)
        if modules is None or any(isinstance(leaf, Tensor) and leaf.device != device for leaf in leaves):
            return function(*args)
        shapes = [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        precision = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        modes = torch.are_deterministic_algorithms_enabled(), torch.is_inference_mode_enabled()
        key = repr((shapes, structure, settings, precision, modes))
        with self.lock:
            # Graphs share one memory pool, which is safe only while they run in order on one stream.
            if (state := (modules, gpu.current_stream(device))) != self.state:
                self.state, self.graphs = state, {}
            if key not in self.graphs:
                if len(self.graphs) < MAX_GRAPHS:
                    self.graphs[key] = None
                return function(*args)
            if self.graphs[key] is None:
                pool = next((entry[0].pool() for entry in self.graphs.values() if entry), None)
                static = tree_map_only(Tensor, Tensor.clone, leaves)
                self.graphs[key] = *capture(lambda: function(*tree_unflatten(static, structure)), device, pool), static
            graph, output, static = self.graphs[key]
            for target, leaf in zip(static, leaves, strict=True):
                if isinstance(leaf, Tensor):
                    target.copy_(leaf)
            graph.replay()
            return tree_map_only(Tensor, Tensor.clone, output)
