"""A fused forward for pre-LayerNorm transformer layers: each residual add and the norm after it are one pass.

Where all of a layer's parts are plain, `whole_layer` runs it on their weights. On a GPU it is otherwise left
stock, since ops that are called one by one cost the host more than they save.

The add that ends a layer is followed by the next layer's norm. The module that loops over the layers sets up that
handover, when nothing can come between two of them.
"""

import dis
import inspect
import threading
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mmkernels.hf.core.hooks import has_foreign_hooks
from mmkernels.hf.core.overrides import has_stock_forward, wiring_of
from mmkernels.hf.core.private_transformers import CHECKPOINTING, checkpoint_of
from mmkernels.hf.core.probe import Checked, Unrecognised, still_holds
from mmkernels.hf.speed.layer_check import LayerWiring, attend, is_as_checked, scaled
from mmkernels.hf.speed.whole_layer import Plan, Plans
from mmkernels.nn.plain import plain_weights
from mmkernels.ops.add_norm.op import add_layer_norm
from mmkernels.runtime import backends
from mmkernels.runtime.casts import autocast_dtype
from mmkernels.runtime.private_torch import pass_through

_CACHE_OPTIONS = ("use_cache", "cache", "layer_past")  # which transformers turns off in a checkpoint


class _Handover(threading.local):
    def __init__(self) -> None:
        self.next_norms: dict[nn.Module, nn.Module] | None = None  # for each layer of the loop that is running
        self.ready: tuple[Tensor, nn.Module, Tensor] | None = None  # a layer's output, the next norm, and its result


_handover = _Handover()


def _norm_weights(norm: Any, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """None if the norm must be called."""
    weights = plain_weights(norm, nn.LayerNorm)
    fits = weights is not None and weights[0].dtype is x.dtype and weights[0].shape == x.shape[-1:]
    return weights if fits and weights[0].get_device() == x.get_device() else None  # type: ignore[index]


def _add_and_norm(x: Tensor, update: Tensor, norm: Any) -> tuple[Tensor, Tensor | None]:
    """The sum, and its norm if one kernel can give both."""
    weights = None if norm is None else _norm_weights(norm, x)
    if weights is None or type(update) is not Tensor or update.shape != x.shape:
        return x + update, None
    if update.dtype is not x.dtype and not (x.dtype is torch.float32 and autocast_dtype(x)):
        return x + update, None
    return add_layer_norm(x, update, *weights, norm.eps)


def _tail_by_calls(
    layer: Any, wiring: LayerWiring, x: Tensor, attended: Tensor, next_norm: nn.Module | None
) -> tuple[Tensor, Tensor | None]:
    norm, mlp = layer._modules[wiring.second.norm], layer._modules[wiring.second.body]
    x, normed = _add_and_norm(x, scaled(layer, wiring.first.scale, attended), norm)
    return _add_and_norm(x, scaled(layer, wiring.second.scale, mlp(norm(x) if normed is None else normed)), next_norm)


def _take_over(layer: nn.Module, x: Tensor, norm: nn.Module) -> tuple[Tensor, nn.Module | None]:
    """``norm(x)``, which the layer before may have left, and the norm whose result this layer should leave."""
    if torch.compiler.is_compiling() or _handover.next_norms is None:
        return norm(x), None
    ready, _handover.ready = _handover.ready, None
    is_ready = ready is not None and ready[0] is x and ready[1] is norm
    return ready[2] if is_ready else norm(x), _handover.next_norms.get(layer)  # type: ignore[index]


def forward(
    layer: Any, stock: Callable[..., Tensor], wiring: LayerWiring, plans: Plans, /, *args: Any, **kwargs: Any
) -> Tensor:
    x = args[0] if args else None
    if type(x) is not Tensor or not backends.use_kernels(x):
        return stock(*args, **kwargs)
    if torch.compiler.is_compiling():
        plan, weights = None, None
        can_fuse = x.is_cpu and not backends.is_left_to_inductor(x) and is_as_checked(layer, wiring)
    else:
        plan = plans.current(layer, wiring)
        weights = plan.weights(x)
        can_fuse = plan.can_fuse and (weights is not None or x.is_cpu) and x.numel() > 0
    if not can_fuse:
        return stock(*args, **kwargs)
    if (checkpoint := checkpoint_of(layer)) is None:
        return _run(layer, wiring, plan, weights, args, kwargs)
    if plan is None or any(kwargs.get(name) not in (None, False) for name in _CACHE_OPTIONS):
        return stock(*args, **kwargs)
    return checkpoint(partial(_run_in_checkpoint, layer, wiring, plan, kwargs), *args)


def _run_in_checkpoint(layer: Any, wiring: LayerWiring, plan: Plan, kwargs: dict[str, Any], *args: Any) -> Tensor:
    """The weights are read in each pass, as sharding may have swapped them in between."""
    return _run(layer, wiring, plan, plan.weights(args[0]), args, kwargs)


def _run(
    layer: Any,
    wiring: LayerWiring,
    plan: Plan | None,
    weights: list[Any] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Tensor:
    x = args[0]
    normed, next_norm = _take_over(layer, x, layer._modules[wiring.first.norm])
    if plan is None or weights is None:
        x, next_normed = _tail_by_calls(layer, wiring, x, attend(layer, wiring, normed, args[1:], kwargs), next_norm)
    else:
        attended = plan.attend(layer, weights, normed, args[1:], kwargs)
        del normed  # before the MLP, where memory peaks
        x, next_normed = plan.finish(weights, x, attended, next_norm)
    if next_norm is not None and next_normed is not None:
        _handover.ready = x, next_norm, next_normed
    return x


def _next_norms(layers: nn.Module) -> dict[nn.Module, nn.Module] | None:
    """None if anything but the loop may come between two layers, or run one alone, as checkpoints do."""
    norms = []
    for layer in layers._modules.values():
        if layer is None or (wiring := wiring_of(layer, forward)) is None or has_foreign_hooks(layer):
            return None
        if layer.training and getattr(layer, CHECKPOINTING, False):
            return None
        norms.append((layer, layer._modules[wiring.first.norm]))
    return {layer: norm for (layer, _), (_, norm) in pairwise(norms)}  # type: ignore[misc]


@pass_through
def loop_forward(
    owner: nn.Module, stock: Callable[..., Any], name: str, checked: Checked, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling() or not still_holds(owner, checked):
        return stock(*args, **kwargs)
    x = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    if x is None or not backends.use_kernels(x):
        return stock(*args, **kwargs)
    outer, _handover.next_norms = _handover.next_norms, _next_norms(getattr(owner, name))
    try:
        return stock(*args, **kwargs)
    finally:
        _handover.next_norms, _handover.ready = outer, None


def check_loop(owner: nn.Module) -> Checked:
    """That the loop can't change a layer's output in place, or skip layers at random."""
    if not has_stock_forward(owner):
        raise Unrecognised("its forward is not transformers' own")
    for step in dis.get_instructions(inspect.unwrap(type(owner).forward)):
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if (
            step.opname in ("STORE_SUBSCR", "STORE_SLICE")
            or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
            or (is_attribute and (step.argval.endswith("_") or step.argval == "rand"))
        ):
            raise Unrecognised("its loop may change a layer's output")
    return Checked((("forward", type(owner).forward),), (), ())
