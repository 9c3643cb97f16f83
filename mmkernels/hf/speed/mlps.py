"""A fused forward for plain and gated MLPs, in towers and language models alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmkernels.hf.core.overrides import has_only_overrides, wiring_of
from mmkernels.hf.core.probe import Checked, Probe, Unrecognised, agree, has_one_input, is_dropout, is_idle, still_holds
from mmkernels.nn.plain import call_linear, is_plain, is_unhooked, plain_weights
from mmkernels.ops.activation import reference as activations
from mmkernels.ops.activation.op import activate
from mmkernels.ops.activation.recompute import activated_linear
from mmkernels.ops.dense.op import linear
from mmkernels.runtime import backends
from mmkernels.runtime.private_torch import has_hooks


class MlpWiring(NamedTuple):
    """``last(activation(first(x)))``, or with `up`, ``last(activation(first(x)) * up(x))``."""

    first: str
    activation: str
    up: str | None
    last: str
    idle: tuple[str, ...]
    kind: str  # of the activation
    checked: Checked
    activation_checked: Checked


def _can_fuse(mlp: nn.Module, wiring: MlpWiring, x: Tensor) -> bool:
    # On a GPU, one activation alone saves less than its op costs the host.
    if type(x) is not Tensor or (wiring.up is None and not x.is_cpu) or not backends.use_kernels(x):
        return False
    # Inductor fuses the stock code with its neighbours, which it can't do with an op.
    if torch.compiler.is_compiling() and (wiring.up is not None or backends.is_left_to_inductor(x)):
        return False
    return _is_as_checked(mlp, wiring)


def _is_as_checked(mlp: nn.Module, wiring: MlpWiring) -> bool:
    children: Any = mlp._modules
    for name in wiring.idle:
        if not is_idle(children[name]):
            return False
    activation = children.get(wiring.activation)
    return (
        still_holds(activation, wiring.activation_checked)
        and is_unhooked(activation)
        and still_holds(mlp, wiring.checked)
    )


def forward(mlp: nn.Module, stock: Callable[..., Tensor], wiring: MlpWiring, /, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 1 or not _can_fuse(mlp, wiring, args[0]):
        return stock(*args, **kwargs)
    (x,), bias, up = args, None, None
    children: Any = mlp._modules
    if (first := plain_weights(children[wiring.first])) is None:
        hidden = children[wiring.first](x)
    elif wiring.up is None:  # the bias is cheapest in the activation's pass
        hidden, bias = linear(x, first[0]), first[1]
    else:
        hidden = linear(x, *first)
    if wiring.up is not None:
        up = call_linear(children[wiring.up], x)
    if type(hidden) is not Tensor or not (up is None or (type(up) is Tensor and up.dtype == hidden.dtype)):
        hidden = children[wiring.activation](hidden if bias is None else hidden + bias)
        return children[wiring.last](hidden if up is None else hidden * up)
    owns_hidden = first is not None  # or a hook may have kept it
    if (last := plain_weights(children[wiring.last])) is None:
        return children[wiring.last](activate(hidden, bias, up, wiring.kind, owns_hidden))
    return activated_linear(hidden, bias, up, wiring.kind, *last, owns_hidden)


class Parts(NamedTuple):
    first: nn.Module
    activation: str
    last: nn.Module


def plain_parts(mlp: nn.Module) -> Parts | None:
    """None unless this is an ungated MLP that need not be called."""
    wiring = wiring_of(mlp, forward)
    if wiring is None or wiring.up is not None or has_hooks(mlp) or not _is_as_checked(mlp, wiring):
        return None
    parts = Parts(mlp.get_submodule(wiring.first), wiring.kind, mlp.get_submodule(wiring.last))
    return parts if is_plain(parts.first) and is_plain(parts.last) else None


def gated_wiring(mlp: nn.Module) -> MlpWiring | None:
    """None unless this is a gated MLP that need not be called, if its linear layers need not."""
    wiring = wiring_of(mlp, forward)
    if wiring is None or wiring.up is None or has_hooks(mlp) or not has_only_overrides(mlp):
        return None
    return wiring if _is_as_checked(mlp, wiring) else None


def is_mlp(module: nn.Module) -> bool:
    """Two or three linear layers and one child without weights, apart from dropout."""
    children = [child for child in module.children() if not is_dropout(child)]
    others = [child for child in children if not hasattr(child, "in_features")]
    if len(children) not in (3, 4) or len(others) != 1 or isinstance(module, (nn.Sequential, nn.ModuleList)):
        return False
    return has_one_input(module) and next(others[0].parameters(), None) is None


def _recognise_activation(activation: nn.Module) -> tuple[str, Checked]:
    probe = Probe(activation)
    x = probe.rows(64)
    expected = probe.run_stock(x.clone())
    for kind in activations.KINDS:
        if agree(activations.bias_activation(x, None, kind), expected):
            return kind, probe.checked()
    raise Unrecognised(f"there is no kernel for {type(activation).__name__}")


def recognise(mlp: nn.Module) -> MlpWiring:
    children = dict(mlp.named_children())
    idle = tuple(name for name, child in children.items() if is_dropout(child))
    (activation,) = [name for name, child in children.items() if name not in idle and not hasattr(child, "in_features")]
    kind, activation_checked = _recognise_activation(children[activation])

    probe = Probe(mlp)
    x = probe.rows(next(child.in_features for child in children.values() if hasattr(child, "in_features")))  # type: ignore[arg-type]
    probe.run_stock(x)
    *calls, last = [call for call in probe.calls if call.child not in idle]
    (activated,) = [call.args[0] for call in calls if call.child == activation]
    (first,) = [call.child for call in calls if call.output is activated]
    up = next((call.child for call in calls if call.child not in (first, activation)), None)

    def wired(stand_in: Any, x: Tensor) -> Tensor:
        hidden = getattr(stand_in, activation)(getattr(stand_in, first)(x))
        return getattr(stand_in, last.child)(hidden if up is None else hidden * getattr(stand_in, up)(x))

    probe.compare(wired, x)
    if "dtype" in probe.names():  # the probe has seen only one
        raise Unrecognised("its forward depends on the dtype")
    return MlpWiring(first, activation, up, last.child, idle, kind, probe.checked(), activation_checked)
