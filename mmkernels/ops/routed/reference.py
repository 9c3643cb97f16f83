import torch
from torch import Tensor
from torch.nn.functional import linear


def route(visual_mask: Tensor) -> tuple[Tensor, Tensor]:
    order = visual_mask.flatten().to(torch.uint8).argsort(stable=True)
    return order.to(torch.int32).view(visual_mask.shape), (~visual_mask).sum(dtype=torch.int32).view(1)


def visual_mask(order: Tensor, text_count: Tensor) -> Tensor:
    is_visual = torch.arange(order.numel(), device=order.device) >= text_count
    return torch.zeros_like(is_visual).scatter(0, order.flatten().long(), is_visual).view(order.shape)


def routed_linear(
    x: Tensor,
    order: Tensor,
    text_count: Tensor,
    text_weight: Tensor,
    visual_weight: Tensor,
    text_bias: Tensor | None,
    visual_bias: Tensor | None,
) -> Tensor:
    visual = visual_mask(order, text_count)[..., None]
    # Each expert sees zeros in the other's rows, so that not even a NaN there reaches its gradient.
    from_visual = linear(torch.where(visual, x, 0), visual_weight, visual_bias)
    return torch.where(visual, from_visual, linear(torch.where(visual, 0, x), text_weight, text_bias))
