"""An op's calls on a GPU: each goes through the launcher until it has come often enough to get a shortcut."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from mmkernels.runtime import backends, tuning, verify
from mmkernels.runtime.launches import first_tensor, listed
from mmkernels.runtime.shortcuts import Recording, Shortcuts, can_record

_FIRST_WAIT = 8  # calls; a recording costs about as much as this many trips through the launcher
_GATE = verify.Gate()


class Repeats:
    """Counts the calls of one signature that no shortcut took."""

    def __init__(self) -> None:
        self._generation, self._count, self._wait = tuning.generation, 0, _FIRST_WAIT

    def is_due(self) -> bool:
        """Whether to record this call. The wait doubles, so strides that never settle cost few recordings."""
        if self._generation != tuning.generation:
            self._generation, self._count, self._wait = tuning.generation, 0, _FIRST_WAIT
        self._count += 1
        if self._count < self._wait:
            return False
        self._count, self._wait = 0, 2 * self._wait
        return True


class GpuCalls:
    def __init__(self, package: str, name: str, allocate: Callable[..., Any]) -> None:
        self.package, self.name, self.allocate = package, name, allocate
        self.shortcuts, self.shortcuts_in_place = Shortcuts(), Shortcuts()
        self.refused: set[torch.device] = set()  # where a kernel of this op failed its first-use check

    def run(self, launcher: Callable[..., None], repeats: Repeats, args: Sequence[Any], in_place: bool = False) -> Any:
        if not (repeats.is_due() and can_record(first_tensor(args))):
            return self._launch(launcher, in_place, args)
        recording, outputs = Recording(), args[0] if in_place else self.allocate(*args)
        if self._fill(launcher, recording, args, outputs):
            shortcut = recording.shortcut(self.name, args, outputs, partial(self._launch, launcher, in_place))
            (self.shortcuts_in_place if in_place else self.shortcuts).add(args, shortcut, recording.generation)
        return outputs

    def _launch(self, launcher: Callable[..., None], in_place: bool, args: Sequence[Any]) -> Any:
        outputs = args[0] if in_place else self.allocate(*args)
        self._fill(launcher, _GATE, args, outputs)
        return outputs

    def _fill(self, launcher: Callable[..., None], gate: verify.Gate, args: Sequence[Any], outputs: Any) -> bool:
        """Whether the gate saw the whole of the work."""
        gate.run(launcher, args, listed(outputs))
        backends.record(self.name, "gpu")
        return True
