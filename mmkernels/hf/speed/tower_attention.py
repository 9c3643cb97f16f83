"""Lean forwards for the two forms of attention that most towers have. They also serve under torch.compile.

Plain: three projections, attention and an output projection. Packed: all images in one sequence, with one projection
and 2D RoPE. Whatever a lean forward can't do goes to the module's own forward, redirected.
"""

import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mmkernels.hf.core.overrides import wiring_of
from mmkernels.hf.core.probe import Checked, Probe, Unrecognised, agree, is_dropout, is_idle, still_holds
from mmkernels.hf.speed.attention import PACKED, PLAIN, is_stock_sdpa, redirected_forward, tower_attention
from mmkernels.nn.plain import LinearWeights, call_linear, plain_weights, project_qkv
from mmkernels.ops.attention.op import prefix_attention, supports_head_dim
from mmkernels.ops.rope.op import apply_rope
from mmkernels.runtime import backends

Angles = tuple[Tensor, Tensor]

_RECORDED = "mmkernels_probe"
# Keyword arguments that transformers hands down to every layer, and that SDPA does not act on.
_IGNORED = frozenset(("output_hidden_states", "return_dict", "num_items_in_batch", "use_cache", "max_seqlen"))


class Wiring(NamedTuple):
    projections: tuple[str, ...]  # q, k and v, or one for all three
    output: str | None
    idle: tuple[str, ...]
    head_dim: int
    scale: float | None
    drops: bool  # it has attention dropout while training
    checked: Checked | None = None


def _can_run(module: nn.Module, wiring: Wiring, others: dict[str, Any]) -> bool:
    for name, value in others.items():
        if value is not None and value is not False and name not in _IGNORED:
            return False
    for name in wiring.idle:
        if not is_idle(module._modules[name]):
            return False
    return (
        not (wiring.drops and module.training) and is_stock_sdpa(module) and still_holds(module, wiring.checked)  # type: ignore[arg-type]
    )


def _attend_plain(module: nn.Module, wiring: Wiring, x: Tensor, mask: Tensor | None) -> Tensor:
    """All but the output projection."""
    children, (q_name, k_name, v_name), (batch, length, _) = module._modules, wiring.projections, x.shape
    q, k, v = project_qkv(x, (children[q_name], children[k_name], children[v_name]), in_rows=True)
    width = q.shape[-1]
    heads = width // wiring.head_dim
    q = q.view(batch, length, heads, wiring.head_dim).transpose(1, 2)
    k = k.view(batch, length, heads, wiring.head_dim).transpose(1, 2)
    v = v.view(batch, length, heads, wiring.head_dim).transpose(1, 2)
    out = tower_attention(q, k, v, mask, wiring.scale)
    if out is None:
        out = nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=wiring.scale)
    return out.transpose(1, 2).reshape(batch, length, width)


def _attend_packed(module: nn.Module, wiring: Wiring, x: Tensor, bounds: Tensor, angles: Angles) -> Tensor:
    length, projection = x.shape[0], module._modules[wiring.projections[0]]
    projected = call_linear(projection, x).view(1, length, -1, wiring.head_dim).transpose(1, 2)
    heads = projected.shape[1] // 3
    q_and_k, v = projected.split((2 * heads, heads), dim=1)
    q, k = apply_rope(q_and_k, angles[0][None], angles[1][None]).chunk(2, dim=1)
    out = prefix_attention(q, k, v, prefix=0, scale=wiring.scale, cu_seqlens=bounds)
    return out.transpose(1, 2).reshape(length, -1)


def _attend(module: nn.Module, wiring: Wiring, x: Tensor, named: dict[str, Any]) -> Tensor | None:
    """Either form, without the output projection. None if the module's own forward must run."""
    others = {**named}
    if len(wiring.projections) == 3:
        mask = others.pop("attention_mask", None)
        return _attend_plain(module, wiring, x, mask) if x.dim() == 3 and _can_run(module, wiring, others) else None
    bounds, angles = others.pop("cu_seqlens", None), others.pop("position_embeddings", None)
    if angles is None or angles[0].shape != (x.shape[0], wiring.head_dim) or not _can_run(module, wiring, others):
        return None
    return _attend_packed(module, wiring, x, bounds, angles)


def _finish(module: nn.Module, wiring: Wiring, attended: Tensor) -> Tensor | tuple[Tensor, None]:
    out = attended if wiring.output is None else call_linear(module._modules[wiring.output], attended)
    return (out, None) if len(wiring.projections) == 3 else out


def forward(module: nn.Module, stock: Callable[..., Any], wiring: Wiring, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = len(wiring.projections) == 3
    names = ("hidden_states", "attention_mask" if is_plain else "cu_seqlens")
    named = {**dict(zip(names, args, strict=False)), **kwargs}
    x = named.pop("hidden_states")
    attended = _attend(module, wiring, x, named) if len(args) <= 2 and backends.use_kernels(x) else None
    if attended is None:
        return redirected_forward(module, stock, PLAIN if is_plain else PACKED, *args, **kwargs)
    return _finish(module, wiring, attended)


def before_output(module: Any, x: Tensor, named: dict[str, Any]) -> tuple[Tensor, LinearWeights] | None:
    """For a layer that applies the output projection itself: its input and its weights, or None to call the module."""
    wiring = wiring_of(module, forward)
    if wiring is None or wiring.output is None or (weights := plain_weights(module._modules[wiring.output])) is None:
        return None
    attended = _attend(module, wiring, x, named)
    return None if attended is None else (attended, weights)


class _Seen(threading.local):
    query: Tensor
    options: dict[str, Any]


_seen = _Seen()


def _record(module: nn.Module, query: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    _seen.query, _seen.options = query, options
    return sdpa_attention_forward(module, query, *args, **{**options, "dropout": 0.0})


ALL_ATTENTION_FUNCTIONS.register(_RECORDED, _record)


def _input_width(module: nn.Module) -> int:
    return next(child.in_features for child in module.children() if hasattr(child, "in_features"))  # type: ignore[return-value]


def _observe(module: nn.Module, probe: Probe, inputs: dict[str, Any]) -> tuple[list[str], Wiring]:
    """The children that a training run of the stock forward calls, and what it passes to the attention function."""
    probe.attention_name, probe.stand_in.training = _RECORDED, True
    probe.run_stock(**inputs)
    called = [call.child for call in probe.calls]
    idle = tuple(name for name in called if is_dropout(module._modules[name]))  # type: ignore[arg-type]
    head_dim, options = _seen.query.shape[3], _seen.options
    if not supports_head_dim(head_dim):
        raise Unrecognised(f"its heads have size {head_dim}")
    wiring = Wiring((), None, idle, head_dim, options.get("scaling"), bool(options.get("dropout")))
    return [name for name in called if name not in idle], wiring


def recognise_plain(module: nn.Module) -> Wiring:
    names = [name for name in inspect.signature(type(module).forward).parameters if name != "kwargs"]
    if names[1:] not in (["hidden_states"], ["hidden_states", "attention_mask"]):
        raise Unrecognised("its forward has other arguments")
    probe = Probe(module)
    x = probe.randn(2, 5, _input_width(module)) / 4
    called, wiring = _observe(module, probe, {"hidden_states": x})
    by_role = {name[0]: name for name in called[:3]}  # q_proj or query, and so on
    wiring = wiring._replace(projections=tuple(by_role[role] for role in "qkv"), output=(*called, None)[3])
    masks = [probe.randn(2, 1, 1, 5) > -0.5] if "attention_mask" in names else []
    for given in ([], masks):
        probe.compare(
            lambda stand_in, x, mask=None: _finish(stand_in, wiring, _attend_plain(stand_in, wiring, x, mask)),
            x,
            *given,
        )
    return wiring._replace(checked=probe.checked())


def _packed_inputs(module: nn.Module, probe: Probe) -> dict[str, Any]:
    width = _input_width(module)
    head_dim = getattr(module, "head_dim", None) or width // module.num_heads  # type: ignore[operator]
    return {
        "hidden_states": probe.randn(7, width) / 4,
        "cu_seqlens": torch.tensor([0, 3, 7], dtype=torch.int32),
        "position_embeddings": probe.randn(2, 7, head_dim).unbind(),  # type: ignore[arg-type]
    }


def recognise_packed(module: nn.Module) -> Wiring:
    probe = Probe(module)
    inputs = _packed_inputs(module, probe)
    (projection, output), wiring = _observe(module, probe, inputs)
    wiring = wiring._replace(projections=(projection,), output=output)
    probe.compare(
        lambda stand_in, **named: _finish(stand_in, wiring, _attend_packed(stand_in, wiring, *named.values())), **inputs
    )
    check_packed_route(module)
    return wiring._replace(checked=probe.checked())


def check_packed_route(module: nn.Module) -> str:
    """That the branch of the module's forward for flash attention gives what its branch for SDPA gives.
    Returns the name that leads into that branch."""
    probe, outputs = Probe(module), []
    inputs, probe.stand_in.training = _packed_inputs(module, probe), False
    for probe.attention_name in ("sdpa", PACKED):
        outputs.append(probe.run_stock(**inputs))
    if "is_flash_attention_requested" not in probe.names() or not agree(*outputs):
        raise Unrecognised("its forward has no branch for packed sequences")
    return PACKED
