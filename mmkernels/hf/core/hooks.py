from torch import nn

from mmkernels.hf.core.private_transformers import is_output_recorder
from mmkernels.runtime.private_torch import has_hooks


def has_foreign_hooks(module: nn.Module) -> bool:
    """Any but those by which transformers collects outputs."""
    return has_hooks(module, is_output_recorder)
