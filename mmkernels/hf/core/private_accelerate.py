"""What mmkernels needs of accelerate that has no public name."""

import torch
from torch import Tensor, nn

WRAPPED_FORWARD = "_old_forward"  # where a device hook keeps the forward that it calls


def has_device_hook(owner: object) -> bool:
    return "_hf_hook" in vars(owner)


def execution_device(module: nn.Module) -> torch.device | None:
    """Where a module with a device hook runs. Its weights may be waiting on the meta device."""
    device = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    return None if device is None else torch.device(device)


def read_weight(module: nn.Module, name: str) -> Tensor:
    """The values of one of the module's own weights, also if it is offloaded."""
    weight = getattr(module, name)
    if not (weight.is_meta and has_device_hook(module)):
        return weight
    from accelerate.utils import align_module_device

    with align_module_device(module):
        return getattr(module, name).clone()
