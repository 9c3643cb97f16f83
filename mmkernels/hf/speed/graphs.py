"""Captures and replays CUDA graphs that share one memory pool, without disturbing the rest of the process."""

import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmkernels.runtime.private_torch import TorchDispatchMode, stop_allocating_to, tree_leaves, tree_map_only

# These libraries' threads never touch a GPU.
_IDLE_THREADS = ("tqdm", "rich", "ipykernel", "IPython", "zmq", "torch._inductor", "multiprocessing")
_spare_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: object


class _NoHostTraffic(TorchDispatchMode):
    """Raises where a value would pass between host and device. Left to CUDA, that would spoil the capture's stream."""

    def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(tensor.is_cuda for tensor in tensors):
            if function.overloadpacket is torch.ops.aten.index:
                reads_values = any(tensor.dtype is torch.bool for tensor in tensors[1:])
            else:
                reads_values = bool(
                    {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
                )
            leaves_device = kwargs.get("device") == torch.device("cpu")
            if reads_values or leaves_device or any(tensor.is_cpu and tensor.dim() for tensor in tensors):
                raise RuntimeError(f"{function} needs the host")
        elif tensors and getattr(kwargs.get("device"), "type", "cpu") == "cuda":
            raise RuntimeError(f"{function} copies from the host")
        return function(*args, **kwargs)


def _is_idle(thread: threading.Thread) -> bool:
    target = getattr(thread, "_target", None)
    return any(getattr(part, "__module__", "").startswith(_IDLE_THREADS) for part in (type(thread), target))


class Graphs:
    """The graphs of one model. They share a pool, so each replay's outputs are copied out before the next begins."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool = device, torch.cuda.graph_pool_handle()
        # cuBLAS keeps a workspace for each stream, and the graphs hold its address. So no two models share a stream,
        # and a stream is used again, or each would leave a workspace behind.
        spare = _spare_streams[device]
        self.stream = spare.pop() if spare else torch.cuda.Stream(device)
        weakref.finalize(self, spare.append, self.stream)
        self.held_bytes = 0
        self.last_stream: torch.cuda.Stream | None = None

    @staticmethod
    def is_capturing() -> bool:
        return torch.cuda.is_current_stream_capturing()

    @staticmethod
    def may_capture() -> bool:
        """During a capture, CUDA refuses another thread's synchronize(), and torch may refuse its random numbers."""
        return all(thread is threading.current_thread() or _is_idle(thread) for thread in threading.enumerate())

    def capture(self, function: Callable[[list[Tensor]], object], inputs: Sequence[Tensor]) -> Graph:
        graph, reserved = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self.device)
        with (
            torch.cuda.stream(self.stream),
            warnings.catch_warnings(action="ignore"),
        ):  # of an empty graph, after a failure
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                static = [torch.empty_like(tensor) for tensor in inputs]
                with _NoHostTraffic():
                    output = function(static)
            finally:
                self._end(graph)
        self.held_bytes += torch.cuda.memory_reserved(self.device) - reserved
        return Graph(graph, static, output)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch leaves its allocator and its random generator in the state of a capture. An empty one ends that.
            with suppress(RuntimeError):
                stop_allocating_to(self.device, self.pool)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            raise

    def replay(self, captured: Graph, inputs: Sequence[Tensor]) -> object:
        stream = torch.cuda.current_stream(self.device)
        if self.last_stream is not None and self.last_stream != stream:
            stream.wait_stream(self.last_stream)
        self.last_stream = stream
        for target, source in zip(captured.inputs, inputs, strict=True):
            target.copy_(source)
        captured.graph.replay()
        return tree_map_only(Tensor, Tensor.clone, captured.output)
