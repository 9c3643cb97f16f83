"""When an op may call its kernel without torch's dispatcher, whose Python layers cost more than a small kernel.

That is when the dispatcher would do nothing else: plain tensors, and no compiler, tracer or mode. The private parts of
torch that the ops use are here.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad

TENSORS = (Tensor, torch.nn.Parameter)
_USUAL_KEYS = (_C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)).raw_repr()
_SCALARS = frozenset((int, float, bool, str, type(None)))
_GUARDS: Any = _C._dynamo.guards  # type: ignore[attr-defined]

is_any_autocast_enabled = _C._is_any_autocast_enabled
without_autocast: Any = _C._DisableAutocast
is_deterministic = _C._get_deterministic_algorithms
shares_memory = _C._is_alias_of
# The public calls initialise CUDA or build an object each time. A build without CUDA has neither.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
# Inductor's allocation on the current device: (shape, strides, dtype).
empty_on_gpu = getattr(_GUARDS, "_empty_strided_cuda", None)
HAS_GUARDS = empty_on_gpu is not None and hasattr(_GUARDS, "TensorGuards")


def is_transformed() -> bool:
    """Under forward-mode AD or torch.func."""
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def has_modes() -> bool:
    """The observers that `guard` does not notice."""
    return bool(
        _C._len_torch_dispatch_stack() or _C._is_torch_function_mode_enabled() or forward_ad._current_level >= 0
    )


def is_unobserved() -> bool:
    return not (
        # Dispatch modes, jit.trace, torch.func and vmap each add a key.
        _C._dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS
        or _C._is_torch_function_mode_enabled()
        or forward_ad._current_level >= 0
    )


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test, in C++, that other distinct tensors match these in class, dtype, device, shape, strides, need of a
    gradient, and dispatch keys. The thread's own keys count too: autocast, inference mode, tracers."""
    return _GUARDS.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that prepares for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@contextmanager
def dispatching_to(mode: object) -> Iterator[None]:
    """Send this thread's torch ops to `mode.__torch_dispatch__`. TorchDispatchMode also sets process-wide flags."""
    _C._push_on_torch_dispatch_stack(mode)  # type: ignore[arg-type]
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


def signature(args: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that an op's checks and output shapes depend on, or None if an argument needs the dispatcher."""
    found: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind in TENSORS:
            if arg.is_neg() or arg._is_zerotensor():  # their memory does not hold their values
                return None
            found += arg.shape, arg.dtype, arg.device
        elif kind in _SCALARS or (kind is tuple and arg and type(arg[0]) is int):  # sizes hold nothing else
            found.append(arg)
        elif (kind is tuple or kind is list) and (inner := signature(arg)) is not None:
            found.append(inner)
        else:
            return None
    return tuple(found)
