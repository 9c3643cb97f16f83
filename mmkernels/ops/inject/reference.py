import torch
from torch import Tensor


def inject_prefix(
    patches: Tensor,
    prefix: Tensor,
    position: Tensor,
    view_index: Tensor | None,
    registers: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    views, count = len(patches), prefix.shape[1]
    rows = prefix.expand(views, -1, -1) if view_index is None else prefix.index_select(0, view_index)
    tokens = torch.cat((rows, patches), dim=1) + position
    if registers is not None:
        tokens = torch.cat((tokens[:, :count], registers.expand(views, -1, -1), tokens[:, count:]), dim=1)
    return tokens if weight is None else torch.nn.functional.layer_norm(tokens, weight.shape, weight, bias, eps)
