"""Recognises pre-LayerNorm transformer layers: a norm, attention and an add, then a norm, an MLP and an add."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from mmkernels.hf.core.hooks import has_foreign_hooks
from mmkernels.hf.core.private_transformers import CHECKPOINTING
from mmkernels.hf.core.probe import Call, Checked, Probe, Unrecognised, is_dropout, is_idle, still_holds
from mmkernels.ops.add_norm.op import MAX_CHANNELS


class Scale(NamedTuple):
    """A vector that multiplies a branch's result."""

    child: str | None  # that holds it and does nothing else, or None if the layer holds it
    parameter: str
    checked: Checked | None  # of the child


class Branch(NamedTuple):
    norm: str
    body: str  # the attention or the MLP
    scale: Scale | None


class LayerWiring(NamedTuple):
    first: Branch
    second: Branch
    idle: tuple[str, ...]
    attention_class: type[nn.Module]
    returns_weights: bool  # the attention gives a pair
    names: tuple[str, ...]  # of the layer's arguments after the hidden states, which all go on to its attention
    defaults: dict[str, object]
    passes_others: bool  # so do any further keyword arguments
    checked: Checked


def is_layer(module: nn.Module) -> bool:
    """Two LayerNorms beside at least two other children."""
    norms = [child for child in module.children() if type(child) is nn.LayerNorm]
    others = [child for child in module.children() if child._modules]
    return len(norms) == 2 and len(others) >= 2 and not hasattr(module, "config_class")


def is_as_checked(layer: Any, wiring: LayerWiring) -> bool:
    for name in wiring.idle:
        if not is_idle(layer._modules[name]):
            return False
    # A hook or a wrapper may rely on how the stock layer passes the arguments.
    attention = layer._modules[wiring.first.body]
    if type(attention) is not wiring.attention_class or has_foreign_hooks(attention):
        return False
    own_forward = attention.__dict__.get("forward")
    return (own_forward is None or hasattr(own_forward, "func")) and still_holds(layer, wiring.checked)


def scaled(layer: nn.Module, scale: Scale | None, update: Tensor) -> Tensor:
    if scale is None:
        return update
    return getattr(layer, scale.parameter) * update if scale.child is None else getattr(layer, scale.child)(update)


def attend(
    layer: nn.Module, wiring: LayerWiring, normed: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """Calls the layer's attention with the layer's other arguments."""
    if not wiring.passes_others:
        kwargs = {name: kwargs[name] for name in wiring.names if name in kwargs}
    named = {**wiring.defaults, **dict(zip(wiring.names, args, strict=False)), **kwargs}
    result = getattr(layer, wiring.first.body)(normed, **named)
    return result[0] if wiring.returns_weights else result


def _reference(layer: nn.Module, wiring: LayerWiring, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """What a fused layer computes."""
    first, second = wiring.first, wiring.second
    x = x + scaled(layer, first.scale, attend(layer, wiring, getattr(layer, first.norm)(x), (), kwargs))
    return x + scaled(layer, second.scale, getattr(layer, second.body)(getattr(layer, second.norm)(x)))


def _scale_of(name: str, child: nn.Module) -> Scale:
    probe = Probe(child)
    ((parameter, vector),) = probe.stand_in.named_parameters()
    probe.compare(lambda _, x: x * vector, probe.rows(len(vector)))
    return Scale(name, parameter, probe.checked())


def _branches(layer: nn.Module, calls: list[Call]) -> list[Branch]:
    children = dict(layer.named_children())
    called = [call.child for call in calls if not is_dropout(children[call.child])]
    _, middle = [index for index, name in enumerate(called) if type(children[name]) is nn.LayerNorm]
    own: list[Scale | None] = [Scale(None, name, None) for name, _ in layer.named_parameters(recurse=False)]
    branches = []
    for (norm, body, *later), scale in zip((called[:middle], called[middle:]), own or (None, None), strict=True):
        branches.append(Branch(norm, body, _scale_of(later[0], children[later[0]]) if later else scale))
    return branches


def _wire(layer: nn.Module, probe: Probe, returns_weights: bool) -> LayerWiring:
    attention_name, attention = next(
        (name, child) for name, child in layer.named_children() if "attention" in type(child).__name__.lower()
    )
    mix, received = probe.mixer(), []

    def attention_stub(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(type(attention).forward).bind(None, *args, **kwargs).arguments
        _, x, *_ = bound.values()
        received.append(dict(list(bound.items())[2:]))
        return (mix(x), None) if returns_weights else mix(x)

    probe.stub(attention_name, attention_stub)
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
        probe.compare(lambda stand_in, x, **kwargs: _reference(stand_in, wiring, x, kwargs), x, **given)
        if received[0] != received[1]:
            raise Unrecognised("its forward passes other arguments to its attention")
    if "dtype" in probe.names():  # the probe has seen only one
        raise Unrecognised("its forward depends on the dtype")
    # Where only transformers' wrapper reads this flag, a fused layer acts on it as that does.
    if CHECKPOINTING not in probe.names():
        probe.settings.pop((CHECKPOINTING,), None)
    return wiring._replace(checked=probe.checked())


def recognise(layer: nn.Module) -> LayerWiring:
    try:
        return _wire(layer, Probe(layer), returns_weights=True)
    except (TypeError, AttributeError):  # the stock forward took the pair for a tensor
        return _wire(layer, Probe(layer), returns_weights=False)
