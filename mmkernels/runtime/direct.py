"""When an op may call its kernel without torch's dispatcher, whose Python layers cost more than a small kernel.

That is when the dispatcher would do nothing else: plain tensors, and no compiler, tracer or mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.runtime.private_torch import has_observers, is_lazy_zero

TENSORS = (Tensor, torch.nn.Parameter)
_SCALARS = frozenset((int, float, bool, str, type(None)))


def is_unobserved() -> bool:
    return not has_observers()


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that prepares for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def signature(args: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that an op's checks and output shapes depend on, or None if an argument needs the dispatcher."""
    found: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind in TENSORS:
            if arg.is_neg() or is_lazy_zero(arg):  # their memory does not hold their values
                return None
            found += arg.shape, arg.dtype, arg.device
        elif kind in _SCALARS or (kind is tuple and arg and type(arg[0]) is int):  # sizes hold nothing else
            found.append(arg)
        elif (kind is tuple or kind is list) and (inner := signature(arg)) is not None:
            found.append(inner)
        else:
            return None
    return tuple(found)
