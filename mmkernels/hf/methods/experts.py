"""Visual experts in a language model's attention.

The attention's own forward runs, on a view of the module whose projections route each token. The plan reaches each
layer as a keyword argument, so a checkpointed layer is redone with the plan that it first ran with.
"""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mmkernels.hf.core.overrides import has_instance_forward, override
from mmkernels.hf.core.private_accelerate import execution_device, read_weight
from mmkernels.hf.core.private_transformers import parallel_plan, shard_like
from mmkernels.hf.core.state import ModelState, current
from mmkernels.hf.core.structure import view_with
from mmkernels.hf.families.base import Family
from mmkernels.hf.methods import fused_experts
from mmkernels.hf.methods.method import Addition, Method
from mmkernels.hf.options import Options
from mmkernels.hf.report import Report
from mmkernels.hf.speed import rotary_attention
from mmkernels.hf.speed.attention import config_for
from mmkernels.nn.plain import linear_from
from mmkernels.nn.routed import make_expert, route_layers
from mmkernels.ops.routed.plan import RoutingPlan, route

# The names that transformers gives to projections, and their experts' names.
_INPUT_EXPERTS = {
    "q_proj": "q_expert",
    "k_proj": "k_expert",
    "v_proj": "v_expert",
    "qkv_proj": "qkv_expert",
    "query_key_value": "qkv_expert",
    "Wqkv": "qkv_expert",
    "c_attn": "qkv_expert",
    "q_a_proj": "q_expert",
    "kv_a_proj_with_mqa": "kv_expert",
}
_OUTPUT_EXPERTS = {"o_proj": "o_expert", "out_proj": "o_expert", "dense": "o_expert", "c_proj": "o_expert"}


class Routing(NamedTuple):
    plan: RoutingPlan
    language_model: nn.Module


class Site(NamedTuple):
    """Where one expert belongs."""

    path: str  # of the attention, from the language model
    attention: nn.Module
    projection: str
    expert: str


def find_sites(language_model: nn.Module, options: Options) -> list[Site]:
    """Layers without such projections, as in hybrid models or where keys and values are shared, get no expert."""
    names = _INPUT_EXPERTS | _OUTPUT_EXPERTS if options.expert_output else _INPUT_EXPERTS
    sites = []
    for path, module in language_model.named_modules():
        children = dict(module.named_children())
        if children.keys() & _INPUT_EXPERTS.keys() and not re.search("cross_?att|encoder_attn|indexer", path):
            sites += [Site(path, module, name, expert) for name, expert in names.items() if name in children]
    return sites


class Experts(Method):
    option = "visual_experts"

    def check(self, base: PreTrainedModel, family: Family, options: Options) -> None:
        language_model = family.language_model(base)
        if not (sites := find_sites(language_model, options)):
            raise ValueError(
                f"visual_experts finds no attention in {type(language_model).__name__}: "
                f"no module has a layer named {', '.join(_INPUT_EXPERTS)}"
            )
        for site in sites:
            kind = type(site.attention)
            if has_instance_forward(site.attention):
                raise ValueError(f"visual_experts needs {kind.__name__}'s own forward, which has been replaced")
            if not any(site.projection in _names_in_forward(ancestor) for ancestor in kind.__mro__):
                raise ValueError(f"visual_experts needs {kind.__name__}.forward to call its {site.projection}")

    def new_modules(self, base: PreTrainedModel, family: Family, options: Options) -> list[Addition]:
        language_model = family.language_model(base)
        return [
            Addition(site.attention, site.expert, _new_expert(site, options, language_model))
            for site in find_sites(language_model, options)
            if not hasattr(site.attention, site.expert)
        ]

    def install(self, model: PreTrainedModel, state: ModelState, report: Report) -> None:
        sites = find_sites(state.family.language_model(model.base_model), state.family.options)
        by_attention: dict[nn.Module, dict[str, str]] = {}
        for site in sites:
            by_attention.setdefault(site.attention, {})[site.projection] = site.expert
        forms = {attention: rotary_attention.recognise(attention) for attention in by_attention}
        for attention, experts in by_attention.items():
            override(attention, "forward", _attend, experts, forms[attention])
        names = list(dict.fromkeys(site.expert for site in sites))
        fused = sum(form is not None for form in forms.values())
        report.new_modules += names
        report.changes.append(f"visual experts: {', '.join(names)} in {len(forms)} layers, {fused} fused with RoPE")

    @torch.no_grad()
    def trained(self, base: PreTrainedModel, family: Family) -> set[str]:
        language_model, options = family.language_model(base), family.options
        return {
            site.expert
            for site in find_sites(language_model, options)
            if _differs(getattr(site.attention, site.expert), _new_expert(site, options, language_model))
        }

    def remove(self, model: PreTrainedModel, family: Family) -> None:
        for key in parallel_styles(model, family):
            parallel_plan(model).pop(key, None)
        for site in find_sites(family.language_model(model.base_model), family.options):
            delattr(site.attention, site.expert)


def _names_in_forward(kind: type) -> tuple[str, ...]:
    forward = inspect.unwrap(vars(kind).get("forward", len))
    return forward.__code__.co_names if inspect.isfunction(forward) else ()


def _new_expert(site: Site, options: Options, language_model: PreTrainedModel) -> nn.Module:
    text = getattr(site.attention, site.projection)
    weight = getattr(text, "weight", None)
    if isinstance(weight, DTensor):
        style = (language_model.config.base_model_tp_plan or {}).get(_pattern(f"{site.path}.{site.projection}"))
        if options.expert_rank is not None or type(text) is not nn.Linear or not (style and has_instance_forward(text)):
            raise ValueError(
                "these experts can't be added to a model that is already sharded; patch it first, "
                "or load a patched checkpoint with mmkernels.from_pretrained"
            )
        expert = linear_from(weight.detach().clone(), None if text.bias is None else text.bias.detach().clone())
        return shard_like(expert, style, weight.device_mesh)
    if isinstance(text, Conv1D):  # GPT-2's linear layer, with its weight transposed
        text = linear_from(read_weight(text, "weight").detach().T.contiguous(), read_weight(text, "bias").detach())
    # A quantised layer's own tensors don't say what it computes in, but the last norm's do.
    vectors = [weight for weight in language_model.parameters() if weight.dim() == 1 and weight.is_floating_point()]
    like = vectors[-1] if vectors else next(language_model.parameters())
    device = execution_device(text) or next(text.parameters(), like).device
    return make_expert(text, options.expert_rank, torch.empty(0, dtype=like.dtype, device=device)).train(
        site.attention.training
    )


def _differs(expert: nn.Module, fresh: nn.Module) -> bool:
    if type(expert) is not type(fresh):
        return True
    # A low-rank expert starts at random, and at zero in `up`.
    pairs = zip(getattr(expert, "up", expert).parameters(), getattr(fresh, "up", fresh).parameters(), strict=False)
    return any(not weight.is_meta and not torch.equal(weight, start) for weight, start in pairs)


def _pattern(path: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", path.lstrip("."))


def parallel_styles(model: PreTrainedModel, family: Family) -> dict[str, str]:
    """Each expert is split as its text layer is. Of a low-rank pair, only the layer on the heads' side is."""
    language_model, plan, styles = family.language_model(model.base_model), parallel_plan(model), {}
    prefix = next(name for name, module in model.named_modules() if module is language_model)
    for site in find_sites(language_model, family.options):
        if style := plan.get(_pattern(f"{prefix}.{site.path}.{site.projection}")):
            part = "" if family.options.expert_rank is None else ".down" if site.expert == "o_expert" else ".up"
            styles[_pattern(f"{prefix}.{site.path}.{site.expert}{part}")] = style
    return styles


def _attend(
    attention: nn.Module,
    stock: Callable[..., Any],
    experts: dict[str, str],
    form: rotary_attention.Form | None,
    /,
    *args: Any,
    routing_plan: RoutingPlan | None = None,
    **kwargs: Any,
) -> Any:
    plan = routing_plan
    if plan is None and (routing := current.call.routing) is not None:
        plan = _plan_without_argument(routing)
    if plan is None and not torch.is_grad_enabled():  # decoding; with gradients, idle experts must get zeros
        return stock(*args, **kwargs)
    if form is not None and not args and fused_experts.applies(attention, form, plan, kwargs):
        return fused_experts.attend(attention, form, plan, kwargs)
    routed: dict[str, object] = {
        name: partial(_project, getattr(attention, name), getattr(attention, expert), plan)
        for name, expert in experts.items()
    }
    if "config" in attention.__dict__:
        routed["config"] = config_for(attention)
    return type(attention).forward(view_with(attention, routed), *args, **kwargs)


def _plan_without_argument(routing: Routing) -> RoutingPlan:
    """For a language model that does not pass keyword arguments on to its attention."""
    language_model = routing.language_model
    if language_model.training and getattr(language_model, "is_gradient_checkpointing", False):
        raise ValueError(
            f"with gradient checkpointing, visual_experts needs {type(language_model).__name__} "
            "to pass its keyword arguments on to its attention"
        )
    return routing.plan


def _project(text: nn.Module, expert: nn.Module, plan: RoutingPlan | None, x: Tensor) -> Tensor:
    if plan is not None:
        plan = plan.to(x.device)
        if x.shape[1] < plan.order.shape[1]:  # layers that share keys and values may run on only the last tokens
            plan = route(plan.visual_mask[:, -x.shape[1] :])
    return route_layers(x, plan, text, expert)
