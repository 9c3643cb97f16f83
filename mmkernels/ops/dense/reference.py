from torch import Tensor
from torch.nn.functional import linear


def dense_qkv(x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    """`parameters` is q's weight and bias, then k's, then v's."""
    return tuple(linear(x, parameters[i], parameters[i + 1]) for i in (0, 2, 4))
