import torch
from torch import Tensor

KINDS = ("gelu", "gelu_tanh", "quick_gelu", "silu")


def bias_activation(x: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    x = x if bias is None else x + bias.to(x.dtype)
    if kind == "silu":
        return torch.nn.functional.silu(x)
    if kind == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    return torch.nn.functional.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")


def gated_activation(x: Tensor, up: Tensor, kind: str) -> Tensor:
    return bias_activation(x, None, kind) * up
