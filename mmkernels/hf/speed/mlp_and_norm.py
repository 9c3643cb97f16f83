"""Fused forwards for MLPs and RMSNorm, in the tower and the language model alike."""

from typing import Any

import torch
from torch import Tensor, nn

from mmkernels.hf.core.overrides import has_stock_forward, override
from mmkernels.nn.plain import call_linear, is_plain, is_unhooked
from mmkernels.ops.activation.op import activate
from mmkernels.ops.activation.recompute import activated_linear
from mmkernels.ops.add_norm.op import MAX_CHANNELS, rms_norm
from mmkernels.ops.dense.op import linear
from mmkernels.runtime.backends import is_left_to_inductor

_ACTIVATIONS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "SiLUActivation": "silu",
    "SiLU": "silu",
}
# By exact class: others of these shapes add clamps, multipliers or offsets.
_LLAMA_LIKE = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen2_5_VL", "Qwen3VLText")
_GATED_MLPS = {f"{name}MLP" for name in (*_LLAMA_LIKE, "Gemma3")}
_RMS_NORMS = {f"{name}RMSNorm" for name in _LLAMA_LIKE}
_LAUNCH_BOUND = 2**18  # elements; below this, two of torch's GPU launches cost less than one of Triton's


def _kind(activation: nn.Module) -> str | None:
    return _ACTIVATIONS.get(type(activation).__name__) if is_unhooked(activation) else None


def _finish(layer: Any, x: Tensor, bias: Tensor | None, up: Tensor | None, kind: str, owns_x: bool) -> Tensor:
    if is_plain(layer):
        return activated_linear(x, bias, up, kind, layer.weight, layer.bias, owns_x)
    return layer(activate(x, bias, up, kind, owns_x))


def plain_mlp(mlp: Any, stock: Any, names: tuple[str, str, str], hidden_state: Tensor) -> Tensor:
    first, activation, second = [getattr(mlp, name) for name in names]
    if (kind := _kind(activation)) is None or is_left_to_inductor(hidden_state):
        return stock(hidden_state)
    if is_plain(first):
        return _finish(second, linear(hidden_state, first.weight), first.bias, None, kind, True)
    return _finish(second, first(hidden_state), None, None, kind, False)


def _gated_mlp(mlp: Any, stock: Any, x: Tensor) -> Tensor:
    # Inductor fuses the stock code with its neighbours, which it can't do with an op.
    if torch.compiler.is_compiling() or (not x.is_cpu and x.numel() < _LAUNCH_BOUND):
        return stock(x)
    if (kind := _kind(mlp.act_fn)) is None:
        return stock(x)
    first = mlp.gate_proj
    owns_gate = is_plain(first)
    gate, up = linear(x, first.weight, first.bias) if owns_gate else first(x), call_linear(mlp.up_proj, x)
    if type(gate) is not Tensor or type(up) is not Tensor or gate.dtype != up.dtype:
        return mlp.down_proj(mlp.act_fn(gate) * up)
    return _finish(mlp.down_proj, gate, None, up, kind, owns_gate)


def _rms_norm(norm: Any, stock: Any, hidden_states: Tensor) -> Tensor:
    weight = norm.weight
    if torch.compiler.is_compiling() or type(hidden_states) is not Tensor or type(weight) is not nn.Parameter:
        return stock(hidden_states)
    if weight.dtype != hidden_states.dtype or weight.dtype == torch.float64 or weight.numel() > MAX_CHANNELS:
        return stock(hidden_states)
    return rms_norm(hidden_states, weight, norm.variance_epsilon)


def fuse(model: nn.Module) -> tuple[int, int]:
    """Returns how many gated MLPs and RMSNorms are now fused. Those that another library has changed are left."""
    counts = []
    for names, forward in ((_GATED_MLPS, _gated_mlp), (_RMS_NORMS, _rms_norm)):
        found = [module for module in model.modules() if type(module).__name__ in names and has_stock_forward(module)]
        for module in found:
            override(module, "forward", forward)
        counts.append(len(found))
    return counts[0], counts[1]
