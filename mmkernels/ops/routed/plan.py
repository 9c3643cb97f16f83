"""The routing plan: which tokens are text and which are visual."""

from typing import NamedTuple

import torch
from torch import Tensor

from mmkernels.ops.routed import reference
from mmkernels.runtime.checks import check_limit, check_tensor
from mmkernels.runtime.registry import Op


class RoutingPlan(NamedTuple):
    order: Tensor  # int32 [B, T]; read flat, the indices of the text tokens and then of the visual ones
    text_count: Tensor  # int32 [1], on the device

    @property
    def visual_mask(self) -> Tensor:
        return reference.visual_mask(*self)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "RoutingPlan":
        return RoutingPlan(*[tensor.to(device, non_blocking=non_blocking) for tensor in self])


def route(visual_mask: Tensor) -> RoutingPlan:
    """Turn a bool ``[B, T]`` mask into a plan that every layer of one forward pass can share."""
    _check_mask(visual_mask)
    return RoutingPlan(*_route(visual_mask))


def _check_mask(visual_mask: Tensor) -> None:
    check_tensor("visual_mask", visual_mask, ("B", "T"), dtypes=(torch.bool,))
    check_limit("the number of tokens", visual_mask.numel())


def check_plan(x: Tensor, order: Tensor, text_count: Tensor) -> None:
    check_tensor("the plan's order", order, ("B", "T"), x, (torch.int32,))
    if order.shape != x.shape[:2]:
        raise ValueError(
            f"the plan was made for a mask of shape {list(order.shape)}, but the input has {list(x.shape[:2])} tokens; "
            "call route again"
        )
    check_tensor("the plan's text_count", text_count, (1,), order)
    check_limit("the number of tokens", order.numel())


_route = Op(
    __package__,
    "route(Tensor visual_mask) -> (Tensor, Tensor)",
    _check_mask,
    lambda mask: (mask.new_empty(mask.shape, dtype=torch.int32), mask.new_empty(1, dtype=torch.int32)),
    reference.route,
)
