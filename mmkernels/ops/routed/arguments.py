"""Names for the flat argument lists of the routed ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

Biases = Sequence[Tensor | None]


class Projection(NamedTuple):
    text_weight: Tensor
    visual_weight: Tensor
    text_bias: Tensor | None
    visual_bias: Tensor | None


def split_qkv(arguments: Sequence[Any]) -> tuple[list[Projection], Sequence[Any]]:
    """The q, k and v projections at the start of `arguments`, and the rest."""
    return [Projection(*arguments[start : start + 4]) for start in (0, 4, 8)], arguments[12:]
