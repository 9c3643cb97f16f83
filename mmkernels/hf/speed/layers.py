"""A fused forward for pre-LayerNorm transformer layers: each residual add and the norm after it are one pass.

The add that ends a layer is followed by the next layer's norm. The module that loops over the layers sets up that
handover, when nothing can come between two of them.
"""

import dis
import inspect
import threading
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmkernels.hf.core.hooks import has_foreign_hooks
from mmkernels.hf.core.overrides import Override, has_stock_forward
from mmkernels.hf.core.probe import Call, Checked, Probe, Unrecognised, is_dropout, is_idle, still_holds
from mmkernels.nn.plain import plain_weights
from mmkernels.ops.add_norm.op import MAX_CHANNELS, add_layer_norm
from mmkernels.runtime import backends
from mmkernels.runtime.private_torch import is_compiled, pass_through


class Branch(NamedTuple):
    norm: str
    children: tuple[str, ...]  # called one after the other; the first of a layer is its attention
    factor: str | None  # a parameter of the layer that scales the result


class LayerWiring(NamedTuple):
    first: Branch
    second: Branch
    idle: tuple[str, ...]
    attention_class: type
    returns_weights: bool  # the attention gives a pair
    names: tuple[str, ...]  # of the layer's arguments after the hidden states, which all go on to its attention
    defaults: dict[str, object]
    passes_others: bool  # so do any further keyword arguments
    checked: Checked


class _Handover(threading.local):
    def __init__(self) -> None:
        self.next_norms: dict[nn.Module, nn.Module] | None = None  # for each layer of the loop that is running
        self.ready: tuple[Tensor, nn.Module, Tensor] | None = None  # a layer's output, the next norm, and its result


_handover = _Handover()


def _add_and_norm(x: Tensor, update: Tensor, norm: Any) -> tuple[Tensor, Tensor | None]:
    """The sum, and its norm if one kernel can give both."""
    weights = plain_weights(norm, nn.LayerNorm)
    if weights is None or type(update) is not Tensor or update.shape != x.shape:
        return x + update, None
    weight, bias = weights
    # Under autocast an update is narrower than the sum.
    is_widest = update.dtype is x.dtype or (x.dtype is torch.float32 and torch.is_autocast_enabled(x.device.type))
    if not is_widest or weight.dtype is not x.dtype or weight.shape != x.shape[-1:] or weight.device != x.device:
        return x + update, None
    return add_layer_norm(x, update, weight, bias, norm.eps)


def _finish(layer: nn.Module, branch: Branch, names: tuple[str, ...], update: Tensor) -> Tensor:
    for name in names:
        update = layer._modules[name](update)  # type: ignore[misc]
    return update if branch.factor is None else getattr(layer, branch.factor) * update


def _run(layer: nn.Module, wiring: LayerWiring, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    children: Any = layer._modules
    first, second, next_norm, normed = wiring.first, wiring.second, None, None
    if not torch.compiler.is_compiling() and _handover.next_norms is not None:
        next_norm, ready, _handover.ready = _handover.next_norms.get(layer), _handover.ready, None
        if ready is not None and ready[0] is x and ready[1] is children[first.norm]:
            normed = ready[2]
        del ready
    if normed is None:
        normed = children[first.norm](x)

    if not wiring.passes_others:
        kwargs = {name: kwargs[name] for name in wiring.names if name in kwargs}
    named = {**wiring.defaults, **dict(zip(wiring.names, args, strict=False)), **kwargs}
    update = children[first.children[0]](normed, **named)
    update = _finish(layer, first, first.children[1:], update[0] if wiring.returns_weights else update)
    x, normed = _add_and_norm(x, update, children[second.norm])
    del update  # as the stock forward does, or the MLP's peak would be higher
    update = _finish(layer, second, second.children, children[second.norm](x) if normed is None else normed)
    del normed
    if next_norm is None:
        return x + update
    x, normed = _add_and_norm(x, update, next_norm)
    if normed is not None:
        _handover.ready = x, next_norm, normed
    return x


def _can_fuse(layer: nn.Module, wiring: LayerWiring, x: Tensor) -> bool:
    if type(x) is not Tensor or not backends.use_kernels(x):
        return False
    if torch.compiler.is_compiling() and (not x.is_cpu or backends.is_left_to_inductor(x)):
        return False
    children: Any = layer._modules
    for name in wiring.idle:
        if not is_idle(children[name]):
            return False
    # A hook or a wrapper may rely on how the stock layer passes the arguments.
    attention = children[wiring.first.children[0]]
    is_as_checked = type(attention) is wiring.attention_class and not has_foreign_hooks(attention)
    own_forward = attention.__dict__.get("forward")
    return (
        is_as_checked and (own_forward is None or hasattr(own_forward, "func")) and still_holds(layer, wiring.checked)
    )


def layer_forward(
    layer: nn.Module, stock: Callable[..., Tensor], wiring: LayerWiring, /, *args: Any, **kwargs: Any
) -> Tensor:
    if not args or not _can_fuse(layer, wiring, args[0]):
        return stock(*args, **kwargs)
    return _run(layer, wiring, args[0], args[1:], kwargs)


def _next_norms(layers: nn.Module) -> dict[nn.Module, nn.Module] | None:
    """None if anything but the loop may come between two layers, or run one alone, as checkpoints do."""
    norms = []
    for layer in layers._modules.values():
        forward = vars(layer).get("forward")
        if type(forward) is not Override or forward.func is not layer_forward or layer is None:
            return None
        if has_foreign_hooks(layer) or is_compiled(layer):
            return None
        if layer.training and getattr(layer, "gradient_checkpointing", False):
            return None
        norms.append((layer, layer._modules[forward.args[2].first.norm]))
    return {layer: norm for (layer, _), (_, norm) in pairwise(norms)}  # type: ignore[misc]


@pass_through
def loop_forward(
    owner: nn.Module, stock: Callable[..., Any], name: str, checked: Checked, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling() or not still_holds(owner, checked):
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


def is_layer(module: nn.Module) -> bool:
    """Two LayerNorms beside at least two other children."""
    norms = [child for child in module.children() if type(child) is nn.LayerNorm]
    others = [child for child in module.children() if child._modules]
    return len(norms) == 2 and len(others) >= 2 and not hasattr(module, "config_class")


def _branches(layer: nn.Module, calls: list[Call]) -> tuple[Branch, Branch]:
    called = [call.child for call in calls if not is_dropout(layer._modules[call.child])]  # type: ignore[arg-type]
    start, middle = [index for index, name in enumerate(called) if type(layer._modules[name]) is nn.LayerNorm]
    first, second = [name for name, weight in layer._parameters.items() if weight is not None] or (None, None)  # type: ignore[assignment]
    return (
        Branch(called[start], tuple(called[start + 1 : middle]), first),
        Branch(called[middle], tuple(called[middle + 1 :]), second),
    )


def _wire(layer: nn.Module, probe: Probe, returns_weights: bool) -> LayerWiring:
    attention_name, attention = next(
        (name, child) for name, child in layer.named_children() if "attention" in type(child).__name__.lower()
    )
    mix, received = probe.mixer(), []

    def attend(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(type(attention).forward).bind(None, *args, **kwargs).arguments
        _, x, *_ = bound.values()
        received.append(dict(list(bound.items())[2:]))
        return (mix(x), None) if returns_weights else mix(x)

    probe.stub(attention_name, attend)
    parameters = list(inspect.signature(type(layer).forward).parameters.values())[2:]
    named = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    others = {"mmkernels_probe": object()} if len(named) < len(parameters) else {}
    marks = {parameter.name: object() for parameter in named}
    (width,) = {child.normalized_shape for child in layer.children() if type(child) is nn.LayerNorm}.pop()
    if width > MAX_CHANNELS:
        raise Unrecognised(f"it has over {MAX_CHANNELS} channels")
    x = probe.rows(width)

    probe.run_stock(x, **marks, **others)
    first, second = _branches(layer, probe.calls)
    idle = tuple({call.child: None for call in probe.calls if is_dropout(layer._modules[call.child])})  # type: ignore[arg-type]
    defaults = {parameter.name: parameter.default for parameter in named if parameter.default is not parameter.empty}
    passes_others = "mmkernels_probe" in received[0].get("kwargs", {})
    wiring = LayerWiring(
        first, second, idle, type(attention), returns_weights, tuple(marks), defaults, passes_others, probe.checked()
    )
    for given in (marks | others, dict.fromkeys(marks)):
        received.clear()
        probe.compare(lambda stand_in, x, **kwargs: _run(stand_in, wiring, x, (), kwargs), x, **given)
        if received[0] != received[1]:
            raise Unrecognised("its forward passes other arguments to its attention")
    if "dtype" in probe.names():  # the probe has seen only one
        raise Unrecognised("its forward depends on the dtype")
    return wiring._replace(checked=probe.checked())


def recognise_layer(layer: nn.Module) -> LayerWiring:
    try:
        return _wire(layer, Probe(layer), returns_weights=True)
    except (TypeError, AttributeError):  # the stock forward took the pair for a tensor
        return _wire(layer, Probe(layer), returns_weights=False)
