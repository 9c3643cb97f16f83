"""What Triton's and NVRTC's launches have in common: each is of one variant, and whoever runs a launcher can watch."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from mmkernels.runtime import private_torch

_AS_IT_IS = nullcontext()


class Variant:
    """One compiled form of a kernel on one device: its constants, tiles, argument types and alignments."""

    def __init__(self, description: str) -> None:
        self.description = description  # the same in every process
        self.trusted = False  # it has passed its first-use check
        self.compiled: Any = None  # Triton's CompiledKernel, from the first launch on


class Stream(int):
    """A stream among a launch's arguments, so that a replay can put its own there."""


class Watch:
    """Hears of a launcher's launches. This one lets them all happen."""

    records = False  # whether it wants `saw` to be called

    def admits(self, variant: Variant) -> bool:
        """Asked before each launch."""
        return True

    def saw(self, start: Callable[..., None], arguments: Sequence[Any]) -> None:
        """``start(*arguments)`` repeats the launch, also with each tensor's address in its place."""

    def depends_on_more(self) -> None:
        """The launcher might launch something else for other arguments of the same layout."""

    def run(self, launcher: Callable[..., None], args: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        previous, thread.watch = thread.watch, self
        try:
            with private_torch.without_autocast() if private_torch.is_any_autocast_enabled() else _AS_IT_IS:
                launcher(*args, *outputs)
        finally:
            thread.watch = previous


class _Thread(threading.local):
    watch = Watch()


thread = _Thread()


def listed(outputs: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (outputs,) if isinstance(outputs, Tensor) else outputs


def first_tensor(args: Sequence[Any]) -> Tensor:
    return args[0][0] if isinstance(args[0], list) else args[0]
