"""What mmkernels needs of torch that has no public name. If a name is gone, the shortcut that needs it is off."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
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


_C: Any = torch._C
_GUARDS: Any = getattr(getattr(_C, "_dynamo", None), "guards", None)


def _has(owner: object, *names: str) -> bool:
    return all(hasattr(owner, name) for name in names)


CAN_SKIP_DISPATCHER = (
    _has(_C, "_dispatch_tls_local_include_set", "_is_torch_function_mode_enabled")
    and _has(Tensor, "_is_zerotensor")
    and _has(profiler, "_is_profiler_enabled")
)
CAN_REPLAY = (
    CAN_SKIP_DISPATCHER
    and _has(_GUARDS, "TensorGuards", "_empty_strided_cuda")
    and _has(_C, "_len_torch_dispatch_stack", "_push_on_torch_dispatch_stack", "_pop_torch_dispatch_stack")
    and _has(_C, "_is_alias_of")
)
_USUAL_KEYS = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView).raw_repr()


@contextmanager
def _autocast_off() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


# Quicker forms of public calls.
without_autocast: Callable[[], Any] = getattr(_C, "_DisableAutocast", _autocast_off)
is_any_autocast_enabled: Callable[[], bool] = getattr(
    _C, "_is_any_autocast_enabled", lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
)
is_deterministic: Callable[[], bool] = getattr(
    _C, "_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    _C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_on_gpu = getattr(_GUARDS, "_empty_strided_cuda", None)  # (shape, strides, dtype), on the current device


_saved_tensor_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", lambda ignore_is_tracing: None)


def has_saved_tensor_hooks() -> bool:
    """True within a checkpoint, among other places."""
    return _saved_tensor_hooks(False) is not None


def is_profiling() -> bool:
    return not CAN_SKIP_DISPATCHER or profiler._is_profiler_enabled


def is_transformed() -> bool:
    """Under forward-mode AD or torch.func."""
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def has_observers() -> bool:
    """Whether anything in this thread needs to see ops in the dispatcher, or this can't be told."""
    return not CAN_SKIP_DISPATCHER or bool(
        # Dispatch modes, jit.trace, torch.func and vmap each add a key.
        _C._dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS
        or _C._is_torch_function_mode_enabled()
        or forward_ad._current_level >= 0
    )


def has_modes() -> bool:
    """The observers that `guard` does not notice."""
    return _C._len_torch_dispatch_stack() > 0 or _C._is_torch_function_mode_enabled() or forward_ad._current_level >= 0


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test, in C++, that other distinct tensors match these in class, dtype, device, shape, strides, need of a
    gradient, and dispatch keys. The thread's own keys count too: autocast, inference mode, tracers."""
    return _GUARDS.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return _C._is_alias_of(first, second)


_tensor_users, _storage_users = getattr(Tensor, "_use_count", None), getattr(_C, "_storage_Use_Count", None)


def count_owners(tensor: Tensor) -> tuple[int, ...]:
    """Counts that rise when C++ code or another tensor holds this one or its memory. Empty if that can't be told."""
    if _tensor_users is None or _storage_users is None:
        return ()
    return _tensor_users(tensor), _storage_users(tensor.untyped_storage()._cdata)


@contextmanager
def dispatching_to(mode: object) -> Iterator[None]:
    """Send this thread's torch ops to `mode.__torch_dispatch__`. TorchDispatchMode also sets process-wide flags."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


is_lazy_zero: Callable[[Tensor], bool] = getattr(Tensor, "_is_zerotensor", lambda tensor: False)


def count_edits(tensor: Tensor) -> int:
    """How often the tensor was changed in place. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version
