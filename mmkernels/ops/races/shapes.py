"""Learns which cases a model makes, from the ops that it calls and the routes that its layers ask about."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from mmkernels.ops import routes, tiles
from mmkernels.ops.attention.op import supports_head_dim
from mmkernels.ops.races.cases import Attention, Case, Dense, Routed
from mmkernels.ops.routed import reference
from mmkernels.ops.routed.arguments import Projection, split_qkv
from mmkernels.ops.routed.runs import runs_of
from mmkernels.runtime import backends
from mmkernels.runtime.private_torch import dispatching_to


class _Observer:
    def __init__(self) -> None:
        self.cases: list[Case] = []

    def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        namespace, _, name = function.name().partition("::")
        if namespace == "mmkernels" and name in _READERS and args[0].is_cuda:
            self.cases.append(_READERS[name](*args))
        return function(*args, **(kwargs or {}))


def _attention(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, cu_seqlens: Tensor | None, *_: object) -> Case:
    return Attention(tuple(q.shape), q.dtype, key_mask is not None, tiles.packed_sequences(cu_seqlens))


def _dense(x: Tensor, *parameters: Any) -> Case:
    return Dense(tuple(x.shape), tuple(len(weight) for weight in parameters[::2]), x.dtype)


def _routed(x: Tensor, order: Tensor, text_count: Tensor, *rest: Any) -> Case:
    layers: Sequence[Projection]
    layers, (cos, _, head_dim) = split_qkv(rest) if len(rest) > 4 else ([Projection(*rest)], (None, None, 1))
    widths, runs = tuple(len(layer.text_weight) for layer in layers), runs_of(reference.visual_mask(order, text_count))
    return Routed(tuple(x.shape), widths, runs, x.dtype, head_dim, cos is not None, layers[0].text_bias is not None)


_READERS: dict[str, Callable[..., Case]] = {
    "prefix_attention": _attention,
    "dense_qkv": _dense,
    "routed_linear": _routed,
    "routed_qkv": _routed,
}


def learn(forwards: Iterable[Callable[[], object]]) -> list[Case]:
    """Runs each of `forwards` once. A trace keeps graphs from being replayed, which would hide their calls."""
    observer = _Observer()
    with backends.trace(), routes.listen() as questions, dispatching_to(observer):
        for forward in forwards:
            forward()
    cases = observer.cases
    for question in questions:
        if "attention" in question.route and supports_head_dim(question.shape[3]):
            cases.append(Attention(question.shape, question.dtype, question.route.startswith("masked")))
        elif question.route.startswith("dense_qkv"):
            cases.append(Dense(question.shape, question.widths, question.dtype))
    return [case for case in dict.fromkeys(cases) if case.dtype in backends.KERNEL_DTYPES and all(case.shape)]
