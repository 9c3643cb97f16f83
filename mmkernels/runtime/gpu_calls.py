"""An op's calls on a GPU: each goes through the launcher until it has come often enough to get a shortcut.

A variant that is new is checked first. If it fails, the op takes its reference on that device from then on.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mmkernels.runtime import backends, private_torch, tuning, verify
from mmkernels.runtime.launches import Watch, first_tensor, listed
from mmkernels.runtime.probes import Probe
from mmkernels.runtime.shortcuts import Recording, Shortcuts, can_record

_FIRST_WAIT = 8  # calls; a recording costs about as much as this many trips through the launcher
_GATE = verify.Gate()
_CHECKING = threading.RLock()


class KernelRefused(RuntimeWarning):
    """A GPU kernel failed its first-use check."""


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
        buffers = listed(outputs)
        if self.refused and buffers[0].device in self.refused:
            self._fill_plainly(args, buffers)
            return False
        try:
            gate.run(launcher, args, buffers)
        except verify.Unchecked:
            pass
        else:
            backends.record(self.name, "gpu")
            return True
        if self._check_and_launch(launcher, args, buffers):
            backends.record(self.name, "gpu")
        else:
            self._fill_plainly(args, buffers)
        return False

    def _check_and_launch(self, launcher: Callable[..., None], args: Sequence[Any], outputs: Sequence[Tensor]) -> bool:
        """Whether the kernels passed and ran."""
        subject, device = verify.Subject(launcher, self.allocate, self._probe()), outputs[0].device
        variants = subject.variants(args, outputs)
        with _CHECKING:
            if device in self.refused:  # by another thread just now
                return False
            try:
                if (verdict := verify.judge(subject, args, variants)) is None:
                    return False
                if verdict.problem is None:
                    Watch().run(launcher, args, outputs)  # with a verdict from disk, this is where they are built
                    for variant in variants:
                        variant.trusted = True
                    return True
                reason = f"gave wrong values in its first-use check ({verdict.problem})"
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                reason = f"could not be built or run ({type(error).__name__}: {str(error)[-400:]})"
            self.refused.add(device)
            self.shortcuts.by_shape, self.shortcuts_in_place.by_shape = {}, {}
        warnings.warn(
            f"mmkernels' GPU kernel for {self.name} {reason}, so this op takes the slower reference path on {device}. "
            "`mmkernels check` checks again.",
            KernelRefused,
            stacklevel=2,
        )
        return False

    def _probe(self) -> Probe:
        return getattr(import_module(f"{self.package}.probes"), self.name)

    def _fill_plainly(self, args: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        with torch.no_grad(), private_torch.without_autocast():
            for output, values in zip(outputs, listed(self._probe().plain(*args)), strict=True):
                output.copy_(values)
        backends.record(self.name, "reference")
