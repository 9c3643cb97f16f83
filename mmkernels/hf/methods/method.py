from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from mmkernels.hf.core.state import ModelState
from mmkernels.hf.families.base import Family
from mmkernels.hf.options import Options
from mmkernels.hf.report import Report


class Addition(NamedTuple):
    owner: nn.Module
    name: str
    module: nn.Module


class Method:
    """The steps of one method. Only `install` and `remove` change the model, and they don't fail."""

    option: str  # the option that turns it on

    def check(self, base: PreTrainedModel, family: Family, options: Options) -> None:
        """Raise if the model can't take the method."""

    def new_modules(self, base: PreTrainedModel, family: Family, options: Options) -> list[Addition]:
        """The modules with new weights that the model does not have yet."""
        return []

    def install(self, model: PreTrainedModel, state: ModelState, report: Report) -> None:
        """Add the overrides, to a model that has the new modules."""
        raise NotImplementedError

    def trained(self, base: PreTrainedModel, family: Family) -> set[str]:
        """The names of the added modules that hold anything that patching again would not bring back."""
        return set()

    def remove(self, model: PreTrainedModel, family: Family) -> None:
        """Take away all that was added, but for the overrides, which `restore` undoes."""
