"""Lets an autograd function save its tensors before it does its last piece of work.

A checkpoint's second pass stops as soon as the last tensor is saved. torch's own products save their inputs first, so
a stock layer's last product runs only once. A function in Python saves after its forward has returned.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmkernels.runtime import private_torch


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, work: Callable[[], Tensor]) -> Tensor:
        return work()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Deferred:
    """For one call: the forward returns `result(...)`, and its caller passes that through `finish`."""

    def __init__(self) -> None:
        self._work: Callable[[], Tensor] | None = None

    def result(self, work: Callable[[], Tensor], like: Tensor, shape: Sequence[int]) -> Tensor:
        """What `work` gives, or within a checkpoint a stand-in for that, which takes no memory."""
        if not private_torch.has_saved_tensor_hooks():
            return work()
        self._work = work
        return like.new_empty_strided(shape, [0] * len(shape))

    def finish(self, result: Tensor) -> Tensor:
        return result if self._work is None else _Finish.apply(result, self._work)
