import torch
from torch import Tensor


def add_layer_norm(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    total = x + update
    return total, torch.nn.functional.layer_norm(total, weight.shape, weight, bias, eps)
