"""Attention with routed Q, K, V and RoPE in one launch, for the modules whose own forward is shown to do the same."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mmkernels.hf.core.probe import still_holds
from mmkernels.hf.speed.rotary_attention import Form, attend_heads, function_of
from mmkernels.nn.routed import route_layers, route_qkv
from mmkernels.ops.routed.plan import RoutingPlan


def applies(attention: Any, form: Form, plan: RoutingPlan | None, inputs: Mapping[str, Any]) -> bool:
    x, rope = inputs["hidden_states"], inputs.get("position_embeddings")
    return (
        isinstance(rope, (tuple, list))
        and rope[0].shape[1:] == (x.shape[1], attention.head_dim)
        and (plan is None or plan.order.shape[1] == x.shape[1])
        and still_holds(attention, form.checked)
    )


def attend(attention: Any, form: Form, plan: RoutingPlan | None, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
    x = inputs["hidden_states"]
    plan = None if plan is None else plan.to(x.device)
    heads = route_qkv(attention, x, plan, inputs["position_embeddings"])
    out, weights = attend_heads(attention, form, function_of(attention, form, x), heads, inputs)
    if hasattr(attention, "o_expert"):
        return route_layers(out, plan, attention.o_proj, attention.o_expert), weights
    return attention.o_proj(out), weights
