"""The first-use check of the dense projections."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from mmkernels.ops.dense import reference
from mmkernels.ops.routed.probes import parameters, token_grids
from mmkernels.runtime.probes import Noise, Probe


def _samples(x: Tensor, *rest: Tensor | None) -> Iterator[tuple[Any, ...]]:
    for grid in token_grids(x):
        yield Noise((*grid, x.shape[2])), *parameters(rest)


dense_qkv = Probe(_samples, reference.dense_qkv)
