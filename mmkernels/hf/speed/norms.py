"""A fused forward for RMSNorm."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmkernels.hf.core.overrides import has_only_overrides, wiring_of
from mmkernels.hf.core.probe import Checked, Probe, Unrecognised, has_one_input, still_holds
from mmkernels.ops.add_norm import reference
from mmkernels.ops.add_norm.op import MAX_CHANNELS, rms_norm
from mmkernels.runtime import backends
from mmkernels.runtime.private_torch import has_hooks

_EPSILON_NAMES = ("variance_epsilon", "eps")


class NormWiring(NamedTuple):
    epsilon: float
    checked: Checked


def forward(norm: nn.Module, stock: Callable[..., Tensor], wiring: NormWiring, /, *args: Any, **kwargs: Any) -> Tensor:
    if torch.compiler.is_compiling():
        return type(norm).forward(norm, *args, **kwargs)  # as `stock` would, with fewer guards
    weight = norm._parameters.get("weight")
    if kwargs or len(args) != 1 or type(weight) is not nn.Parameter:
        return stock(*args, **kwargs)
    (x,) = args
    if type(x) is not Tensor or x.dtype != weight.dtype or x.shape[-1:] != weight.shape:
        return stock(x)
    if not backends.use_kernels(x) or not still_holds(norm, wiring.checked):
        return stock(x)
    return rms_norm(x, weight, wiring.epsilon)


def plain_epsilon(norm: nn.Module) -> float | None:
    """None unless this is an RMSNorm that need not be called."""
    wiring = wiring_of(norm, forward)
    if wiring is None or has_hooks(norm) or not has_only_overrides(norm) or not still_holds(norm, wiring.checked):
        return None
    return wiring.epsilon


def is_rms_norm(module: nn.Module) -> bool:
    """One vector of weights, an epsilon and nothing else. torch's own norms already are one kernel."""
    if module._modules or list(module._parameters) != ["weight"] or type(module).__module__.startswith("torch."):
        return False
    return any(hasattr(module, name) for name in _EPSILON_NAMES) and has_one_input(module)


def recognise(norm: nn.Module) -> NormWiring:
    probe = Probe(norm)
    epsilon = next(getattr(norm, name) for name in _EPSILON_NAMES if hasattr(norm, name))
    weight: Any = probe.stand_in.weight
    if len(weight) > MAX_CHANNELS:
        raise Unrecognised(f"it has over {MAX_CHANNELS} channels")
    x = probe.rows(len(weight))
    for shaped in (x, x[None], x[0]):  # a norm over another dimension can pass for one rank
        probe.compare(lambda _, x: reference.rms_norm(x, weight, epsilon), shaped)
    weight.data = weight.data.bfloat16()
    if probe.run_stock(x.bfloat16()).dtype != torch.bfloat16:
        raise Unrecognised("its forward changes the dtype")
    return NormWiring(epsilon, probe.checked())
