"""What mmkernels needs of torch that has no public name. If a name is gone, the shortcut that needs it is off."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

MOVE_METHOD = "_apply"  # what `to`, `cuda`, `half` and the like call on every module

Function = TypeVar("Function", bound=Callable[..., object])


def has_hooks(module: nn.Module, harmless: Callable[[object], bool] | None = None) -> bool:
    """Whether calling the module would run a hook, other than forward hooks that `harmless` accepts."""
    if (
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    ):
        return True
    if not module._forward_hooks:
        return False
    return harmless is None or not all(map(harmless, module._forward_hooks.values()))


def hook_tables(modules: list[nn.Module]) -> list[dict[int, object]]:
    """Every table whose hooks a call of one of these modules would run."""
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    own = [getattr(module, f"_{kind}") for module in modules for kind in kinds]
    return own + [getattr(every_module, f"_global_{kind}") for kind in kinds]


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


def pass_through(function: Function) -> Function:
    """For a function that only calls others. torch.compile still traces through it, but after a graph break in the
    stock model it does not start a graph here, where each different callee would count against its recompile limit."""
    from torch._dynamo import eval_frame

    if hasattr(eval_frame, "skip_code"):
        eval_frame.skip_code(function.__code__)
    return function


def stop_allocating_to(device: torch.device, pool: tuple[int, int]) -> None:
    """Ends what `capture_begin` started in the allocator, for a capture that could not be ended."""
    torch._C._cuda_endAllocateToPool(device.index, pool)
    torch._C._cuda_releasePool(device.index, pool)
