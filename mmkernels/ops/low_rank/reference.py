import torch
from torch import Tensor
from torch.nn.functional import linear


def low_rank_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, kept: Tensor | None, scale: float
) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        dropped = x if kept is None else x * kept
        update = linear(linear(dropped.to(down.dtype), down), up) * scale
        return (linear(x, weight, bias) + update).to(x.dtype)
