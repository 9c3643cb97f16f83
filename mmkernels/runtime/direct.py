"""When an op may call its kernel without torch's dispatcher, whose Python layers cost more than a small kernel.

That is when the dispatcher would do nothing else: plain tensors, and no compiler, tracer, mode or autocast.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad

_USUAL_KEYS = (_C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)).raw_repr()
_TENSORS = (Tensor, torch.nn.Parameter)
_SCALARS = frozenset((int, float, bool, str, type(None)))


def is_unobserved() -> bool:
    return not (
        # Dispatch modes, jit.trace, torch.func and vmap each add a key.
        _C._dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS
        or _C._is_torch_function_mode_enabled()
        or _C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
    )


def signature(args: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that an op's checks and output shapes depend on, or None if an argument needs the dispatcher."""
    found: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind in _TENSORS:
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
