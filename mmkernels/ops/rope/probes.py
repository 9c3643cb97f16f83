"""The first-use check of RoPE."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from mmkernels.ops.rope.op import rotate_plainly
from mmkernels.runtime.probes import Noise, Probe


def _samples(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Iterator[tuple[Any, ...]]:
    for batch, length in ((2, 37), (1, 37), (2, 1)):
        angles = Noise((min(batch, len(cos)), length, cos.shape[2]))
        yield Noise((batch, length, x.shape[2])), angles, angles, transposed


apply_rope = Probe(_samples, rotate_plainly)
