"""Lean forwards for the two forms of attention that most towers have. They also serve under torch.compile.

Plain: three projections, attention and an output projection. Packed: all images in one sequence, with one projection
and 2D RoPE. Whatever a lean forward can't do goes to the module's own forward, redirected.
"""

import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mmkernels.hf.core.overrides import wiring_of
from mmkernels.hf.core.private_transformers import attention_name
from mmkernels.hf.core.probe import Checked, Probe, Unrecognised, agree, is_dropout, is_idle, still_holds
from mmkernels.hf.speed.attention import PACKED, PLAIN, is_sdpa_unchanged, redirected_forward, tower_attention
from mmkernels.nn.plain import call_linear, is_plain, project_by_weights, project_qkv
from mmkernels.ops.attention.op import prefix_attention, supports_head_dim
from mmkernels.ops.dense.op import linear
from mmkernels.ops.rope.op import apply_rope
from mmkernels.runtime import backends

_RECORDED = "mmkernels_probe"
# Keyword arguments that transformers hands down to every layer, and that SDPA does not act on.
_IGNORED = frozenset(("output_hidden_states", "return_dict", "num_items_in_batch", "use_cache", "max_seqlen"))


class Wiring(NamedTuple):
    projections: tuple[str, ...]  # q, k and v, or one for all three
    arguments: tuple[str, ...]  # that a lean forward acts on, after the hidden states
    output: str | None
    idle: tuple[str, ...]
    head_dim: int
    scale: float | None
    drops: bool  # it has attention dropout while training
    checked: Checked | None = None


def _is_as_checked(module: nn.Module, wiring: Wiring) -> bool:
    for name in wiring.idle:
        if not is_idle(module._modules[name]):
            return False
    is_deterministic = not (wiring.drops and module.training)
    return is_deterministic and attention_name(module.config) == "sdpa" and still_holds(module, wiring.checked)  # type: ignore[arg-type]


def _takes(wiring: Wiring, x: Tensor, named: dict[str, Any]) -> bool:
    """Whether a lean forward can do this call. `named` has all arguments but `x`."""
    for name, value in named.items():
        if value is not None and value is not False and name not in wiring.arguments and name not in _IGNORED:
            return False
    if len(wiring.projections) == 3:
        return x.dim() == 3 and is_sdpa_unchanged()
    angles = named.get("position_embeddings")
    return angles is not None and angles[0].shape == (x.shape[0], wiring.head_dim) and is_sdpa_unchanged()


def _attend_plain(wiring: Wiring, x: Tensor, projected: Sequence[Tensor], named: dict[str, Any]) -> Tensor:
    (batch, length, _), (q, k, v), mask = x.shape, projected, named.get("attention_mask")
    width = q.shape[-1]
    shape = batch, length, width // wiring.head_dim, wiring.head_dim
    q, k, v = q.view(shape).transpose(1, 2), k.view(shape).transpose(1, 2), v.view(shape).transpose(1, 2)
    out = tower_attention(q, k, v, mask, wiring.scale)
    if out is None:
        out = nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=wiring.scale)
    return out.transpose(1, 2).reshape(batch, length, width)


def _attend_packed(wiring: Wiring, projected: Tensor, named: dict[str, Any]) -> Tensor:
    length, (cos, sin) = projected.shape[0], named["position_embeddings"]
    projected = projected.view(1, length, -1, wiring.head_dim).transpose(1, 2)
    heads = projected.shape[1] // 3
    q_and_k, v = projected.split_with_sizes((2 * heads, heads), dim=1)
    q, k = apply_rope(q_and_k, cos[None], sin[None]).chunk(2, dim=1)
    out = prefix_attention(q, k, v, prefix=0, scale=wiring.scale, cu_seqlens=named["cu_seqlens"])
    return out.transpose(1, 2).reshape(length, -1)


def _lean(module: nn.Module, wiring: Wiring, x: Tensor, named: dict[str, Any]) -> Tensor | tuple[Tensor, None]:
    projections = [module._modules[name] for name in wiring.projections]
    if len(projections) == 1:
        attended = _attend_packed(wiring, call_linear(projections[0], x), named)
        return call_linear(module._modules[wiring.output], attended)  # type: ignore[index]
    attended = _attend_plain(wiring, x, project_qkv(x, projections), named)
    return attended if wiring.output is None else call_linear(module._modules[wiring.output], attended), None


def forward(module: nn.Module, stock: Callable[..., Any], wiring: Wiring, /, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if args else kwargs["hidden_states"]
    # Stock's loop over a packed tower's images would break the graph, however small they are.
    if (x.is_cpu and backends.is_left_to_inductor(x) and len(wiring.projections) == 3) or not backends.use_kernels(x):
        return stock(*args, **kwargs)
    named = {**dict(zip(("hidden_states", wiring.arguments[0]), args, strict=False)), **kwargs}
    del named["hidden_states"]
    if len(args) <= 2 and _is_as_checked(module, wiring) and _takes(wiring, x, named):
        return _lean(module, wiring, x, named)
    return redirected_forward(module, stock, PACKED if len(wiring.projections) == 1 else PLAIN, *args, **kwargs)


class Parts(NamedTuple):
    module: nn.Module
    wiring: Wiring
    projections: list[nn.Module]
    output: nn.Module


def plain_parts(module: nn.Module) -> Parts | None:
    """None unless a layer can run this attention on its weights."""
    wiring = wiring_of(module, forward)
    if wiring is None or wiring.output is None or not _is_as_checked(module, wiring):
        return None
    *projections, output = [module.get_submodule(name) for name in (*wiring.projections, wiring.output)]
    return Parts(module, wiring, projections, output) if all(map(is_plain, (*projections, output))) else None


def attend_on_weights(parts: Parts, weights: list[Any], x: Tensor, named: dict[str, Any]) -> Tensor | None:
    """All but the output projection, given each projection's weight and bias. None if the module must be called."""
    module, wiring, projections, _ = parts
    if not _takes(wiring, x, named):
        return None
    if len(projections) == 3:
        return _attend_plain(wiring, x, project_by_weights(x, weights[::2], weights[1::2], in_rows=True), named)
    # Its RoPE is a function beside the class, which a snapshot does not watch.
    return _attend_packed(wiring, linear(x, *weights), named) if still_holds(module, wiring.checked) else None  # type: ignore[arg-type]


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
    wiring = Wiring((), (), None, idle, head_dim, options.get("scaling"), bool(options.get("dropout")))
    return [name for name in called if name not in idle], wiring


def _compare(probe: Probe, wiring: Wiring, inputs: dict[str, Any]) -> None:
    probe.compare(lambda stand_in, hidden_states, **named: _lean(stand_in, wiring, hidden_states, named), **inputs)


def recognise_plain(module: nn.Module) -> Wiring:
    names = [name for name in inspect.signature(type(module).forward).parameters if name != "kwargs"]
    if names[1:] not in (["hidden_states"], ["hidden_states", "attention_mask"]):
        raise Unrecognised("its forward has other arguments")
    probe = Probe(module)
    x = probe.randn(2, 5, _input_width(module)) / 4
    called, wiring = _observe(module, probe, {"hidden_states": x})
    by_role = {name[0]: name for name in called[:3]}  # q_proj or query, and so on
    projections = tuple(by_role[role] for role in "qkv")
    wiring = wiring._replace(projections=projections, arguments=("attention_mask",), output=(*called, None)[3])
    masks = [{"attention_mask": probe.randn(2, 1, 1, 5) > -0.5}] if "attention_mask" in names else []
    for named in ({}, *masks):
        _compare(probe, wiring, {"hidden_states": x, **named})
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
    wiring = wiring._replace(projections=(projection,), arguments=("cu_seqlens", "position_embeddings"), output=output)
    _compare(probe, wiring, inputs)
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
