"""Several forms of one model in the memory of one."""

import copy
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def twin(model: Model, own: Iterable[nn.Parameter] = ()) -> Model:
    """Modules of its own, which can be patched apart, on the same weights. Only those in `own` are copied."""
    shared = {*model.parameters(), *model.buffers()} - set(own)
    return copy.deepcopy(model, {id(tensor): tensor for tensor in shared})
