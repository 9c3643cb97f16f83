"""Visual experts in a language model's attention.

The plan reaches each layer as a keyword argument, so a checkpointed layer is redone with the plan it first ran with.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

from mmkernels.hf.core.overrides import has_stock_forward, override_by_keyword
from mmkernels.hf.core.parts import model_type
from mmkernels.hf.options import Options
from mmkernels.hf.speed.attention import interface as attention_interface
from mmkernels.nn.plain import linear_from
from mmkernels.nn.routed import make_expert, route_layers, route_qkv

LANGUAGE_MODELS = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma3_text": "Gemma 3",
    "qwen2_5_vl_text": "Qwen2",
    "qwen3_vl_text": "Qwen3",
}
_PARALLEL_STYLES = {"q": "colwise", "k": "colwise", "v": "colwise", "o": "rowwise"}


def expert_names(options: Options) -> list[str]:
    return [f"{letter}_expert" for letter in "qkvo"[: 3 + options.expert_output]] if options.visual_experts else []


def new_experts(language_model: Any, options: Options) -> list[tuple[nn.Module, str, nn.Module]]:
    """The missing experts as (attention, name, expert). The model is not changed, so a failure here loses nothing."""
    made = []
    for layer in language_model.layers:
        attention = layer.self_attn
        for name in expert_names(options):
            if not has_stock_forward(attention):
                raise ValueError(f"visual_experts needs transformers' own {type(attention).__name__}.forward")
            if not hasattr(attention, name):
                made.append((attention, name, new_expert(attention, name, options, language_model)))
    return made


def new_expert(attention: Any, name: str, options: Options, language_model: Any) -> Any:
    text, rank = getattr(attention, f"{name[0]}_proj"), options.expert_rank
    weight = getattr(text, "weight", None)
    if isinstance(weight, DTensor):
        if rank is not None or type(text) is not nn.Linear or "forward" not in vars(text):
            raise ValueError(
                "these experts can't be added to a model that is already sharded; patch it first, "
                "or load a patched checkpoint with mmkernels.from_pretrained"
            )
        expert = linear_from(weight.detach().clone(), None if text.bias is None else text.bias.detach().clone())
        return ALL_PARALLEL_STYLES[_PARALLEL_STYLES[name[0]]].install_forward(expert, weight.device_mesh)
    device = next(text.parameters(), language_model.norm.weight).device
    if hook := getattr(text, "_hf_hook", None):  # offloaded weights wait on the meta device
        device = hook.execution_device
    like = torch.empty(0, dtype=language_model.norm.weight.dtype, device=device)
    return make_expert(text, rank, like).train(text.training)


def parallel_plan(prefix: str, options: Options) -> dict[str, str]:
    """Tensor-parallel styles for the experts. Of a low-rank pair, only the layer on the heads' side is split."""
    plan = {}
    for name in expert_names(options):
        part = "" if options.expert_rank is None else ".down" if name[0] == "o" else ".up"
        plan[f"{prefix}.layers.*.self_attn.{name}{part}".lstrip(".")] = _PARALLEL_STYLES[name[0]]
    return plan


def route_attention(language_model: Any) -> None:
    for layer in language_model.layers:
        eager = sys.modules[type(layer.self_attn).forward.__module__].eager_attention_forward
        override_by_keyword(layer.self_attn, "forward", _attend, eager)


def _attend(attention: Any, stock: Any, eager: Any, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
    plan = inputs.pop("routing_plan", None)
    if plan is None and not torch.is_grad_enabled():  # decoding; with gradients, idle experts must get zeros
        return stock(**inputs)
    x, mask = inputs.pop("hidden_states"), inputs.pop("attention_mask", None)
    plan = None if plan is None else plan.to(x.device)
    q, k, v = route_qkv(attention, x, plan, inputs.pop("position_embeddings"))
    if (cache := inputs.pop("cache", None)) is not None:
        k, v = cache.update(k, v, attention.layer_idx, kwargs=inputs)
    elif (cache := inputs.pop("past_key_values", None)) is not None:  # the name in transformers 5.17
        k, v = cache.update(k, v, attention.layer_idx)

    config = attention.config
    if hasattr(attention, "sliding_window") or model_type(config) == "mistral":
        inputs["sliding_window"] = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
    dropout = attention.attention_dropout if attention.training else 0.0
    interface = attention_interface(attention, eager)
    out, weights = interface(attention, q, k, v, mask, dropout=dropout, scaling=attention.scaling, **inputs)
    out = out.reshape(*x.shape[:2], -1).contiguous()
    if hasattr(attention, "o_expert"):
        return route_layers(out, plan, attention.o_proj, attention.o_expert), weights
    return attention.o_proj(out), weights
