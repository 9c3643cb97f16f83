"""Lets the projector learn from the faint directions of its input.

A tower's output lies mostly along a few directions, such as its mean and the patches' positions. Adam's noise along
those limits the rate, while what tells words apart lies in the rest. So a layer's weight W trains as W + D P, where P
shrinks the strongest directions to one strength: the gradient passes through P, and so does the optimizer's update.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from accelerate.utils import broadcast
from torch import Tensor, nn
from transformers import PreTrainedModel

from mmkernels.training.distill import tower
from mmkernels.training.stages import parts_of

IMAGES, _ROWS_AN_IMAGE = 256, 16  # from which the directions are found
_MOST_DIRECTIONS = 256
_SPARE = 8  # channels, and rows, for each direction at the least
_LEAST_KEPT = 0.02  # of a direction, however little the images differ


class Whitener(NamedTuple):
    directions: Tensor  # [channels, count], orthonormal
    removed: Tensor  # [count]: the share of each that is taken away

    @classmethod
    def of(cls, inputs: Tensor) -> "Whitener":
        """For a layer that reads rows like these."""
        count = max(min(_MOST_DIRECTIONS, min(inputs.shape) // _SPARE), 1)
        inputs = (inputs / inputs.abs().max()).nan_to_num()  # values that aren't finite are for the trainer to report
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # a resumed run must find the same
            _, strengths, directions = torch.svd_lowrank(inputs, q=count, niter=1)
        kept = strengths[-1].clamp(min=strengths[0] * _LEAST_KEPT) / strengths
        return cls(directions.contiguous(), 1 - kept.nan_to_num(1).clamp(max=1))

    def __call__(self, rows: Tensor) -> Tensor:
        return rows.addmm(rows @ self.directions * self.removed, self.directions.T, alpha=-1)


@torch.no_grad()
def whiteners(model: PreTrainedModel, records: Iterable[tower.Record]) -> dict[Tensor, Whitener]:
    """By weight, for the projector's linear layers that train, from what they read of these images."""
    trained = {weight for weight in parts_of(model).get("projector", ()) if weight.requires_grad}
    inputs: dict[Tensor, list[Tensor]] = {}

    def keep(layer: nn.Linear, args: tuple[Tensor, ...]) -> None:
        rows = args[0].flatten(0, -2)
        picked = torch.linspace(0, len(rows) - 1, min(len(rows), _ROWS_AN_IMAGE)).round().long()
        inputs.setdefault(layer.weight, []).append(rows[picked].float().cpu())

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and layer.weight in trained:
                hooks.enter_context(layer.register_forward_pre_hook(keep))
        for record in records:
            tower.encode(model, record)
    return {weight: Whitener.of(torch.cat(rows)) for weight, rows in inputs.items()}


@contextmanager
def whitened(optimizer: torch.optim.Optimizer, by_weight: dict[Tensor, Whitener]) -> Iterator[None]:
    """Within the block, these weights' gradients and updates pass through the main rank's whiteners."""
    before: dict[Tensor, Tensor] = {}

    def remember(weight: Tensor, *_: object) -> None:
        before[weight] = weight.detach().clone()

    def redo(weight: Tensor, whitener: Whitener, *_: object) -> None:
        start = before.pop(weight)
        torch.add(start, whitener(weight.data - start), out=weight.data)

    with ExitStack() as hooks:
        for weight, own in by_weight.items():
            whitener = Whitener(*[broadcast(part.to(weight.device)) for part in own])
            hooks.enter_context(weight.register_hook(whitener.__call__))
            hooks.enter_context(optimizer.register_step_pre_hook(partial(remember, weight)))
            hooks.enter_context(optimizer.register_step_post_hook(partial(redo, weight, whitener)))
        yield
