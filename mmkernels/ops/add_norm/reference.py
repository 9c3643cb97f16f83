import torch
from torch import Tensor


def add_layer_norm(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    total = x + update
    dtype = torch.promote_types(total.dtype, weight.dtype)
    bias = None if bias is None else bias.to(dtype)
    return total, torch.nn.functional.layer_norm(total.to(dtype), weight.shape, weight.to(dtype), bias, eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)
