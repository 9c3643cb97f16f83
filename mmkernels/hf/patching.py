"""`patch` and `unpatch`. All checks and all new weights come first, so a refusal leaves the model as it was."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, ProcessorMixin

from mmkernels.hf import saving
from mmkernels.hf.core.overrides import restore
from mmkernels.hf.core.parts import model_type
from mmkernels.hf.families import FAMILIES
from mmkernels.hf.families.bare import Undescribed
from mmkernels.hf.families.base import Family
from mmkernels.hf.methods import experts, forwards, positions, towers
from mmkernels.hf.methods.forwards import STATE
from mmkernels.hf.options import Options
from mmkernels.hf.processing import placeholders
from mmkernels.hf.report import Report
from mmkernels.hf.speed import install as speed
from mmkernels.hf.speed import loss
from mmkernels.nn import PromptAdapter
from mmkernels.ops.merge.geometry import as_window


def patch(
    model: nn.Module,
    processor: Any = None,
    *,
    merge_window: int | Sequence[int] | None = None,
    visual_experts: bool | None = None,
    prompt_cls: bool | None = None,
    frame_positions: bool | None = None,
    expert_output: bool | None = None,
    expert_rank: int | None = None,
    adapter_depth: int | None = None,
    labelled_loss: bool | None = None,
    kernels: Collection[str] | None = None,
    cuda_graphs: bool | int | None = None,
) -> Report:
    """Give one transformers model, and its processor, the fused kernels and the chosen methods, in place.

    With no options (window 1, all else off) only speed changes. On a model that is already patched, an option that
    is left out stays as it is.

    Args:
        merge_window: mean-pool each window of visual tokens before the projector.
        visual_experts: give visual tokens their own Q, K and V weights, starting as copies.
        prompt_cls: replace the tower's CLS by a token made from the prompt.
        frame_positions: let all tokens of one view or frame share a position.
        expert_output: give the output projection an expert too.
        expert_rank: make each expert a low-rank addition to the text weight.
        adapter_depth: the number of linear layers in the prompt adapter, 4 by default.
        labelled_loss: with labels, compute the LM head only where there is a label, and return no logits.
        kernels: the kinds of speed-up to use, of "attention", "norm", "mlp" and "linear"; all by default.
        cuda_graphs: replay the tower's inference as CUDA graphs, which hold at most 1 GiB, or this many bytes.
    """
    model = _unwrap(model)
    family = getattr(model, STATE, None) or _new_family(model)
    changes: dict[str, Any] = {
        "merge_window": None if merge_window is None else as_window(merge_window),
        "visual_experts": visual_experts,
        "prompt_cls": prompt_cls,
        "frame_positions": frame_positions,
        "expert_output": expert_output,
        "expert_rank": expert_rank,
        "adapter_depth": adapter_depth,
        "labelled_loss": labelled_loss,
    }
    before = family.current_options()
    options = replace(before, **{name: value for name, value in changes.items() if value is not None})
    chosen = family.speed.changed(kernels, cuda_graphs)
    _check(model, processor, family, before, options)
    added = _new_modules(model.base_model, family, options)

    for owner, name, module in added:
        owner.add_module(name, module)
    family.options, family.merger.window = options, options.merge_window
    family.speed = chosen
    setattr(model, STATE, family)
    if processor is not None and family.inputs:
        placeholders.link(processor, family)
        family.meet(processor)
    return _install(model, family)


def unpatch(model: nn.Module, processor: Any = None, *, discard_weights: bool = False) -> None:
    """Restore stock behaviour. Refuses if that would drop trained experts or a trained adapter, unless told to."""
    model = _unwrap(model)
    if family := getattr(model, STATE, None):
        base = model.base_model
        added = _added_modules(base, family)
        if not discard_weights and (
            trained := sorted({name for owner, name in added if _is_trained(base, family, owner, name)})
        ):
            raise ValueError(
                f"unpatch would drop the trained weights of {', '.join(trained)}; "
                "save the model first if you need them, then pass discard_weights=True"
            )
        for owner, name in added:
            delattr(owner, name)
        for module in model.modules():
            restore(module)
        for key in _parallel_plan(model, family):
            model._tp_plan.pop(key, None)
        vars(base)["_modules"].pop("visual_merger", None)
        family.options, family.merger.window = Options(), 1  # for a processor that stays linked
        delattr(model, STATE)
    placeholders.unlink(processor)


def _unwrap(model: nn.Module) -> Any:
    """The transformers model inside PEFT's, DDP's or torch.compile's wrapper."""
    while isinstance(model, nn.Module) and not isinstance(model, PreTrainedModel) and len(list(model.children())) == 1:
        (model,) = model.children()
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    return model


def _new_family(model: Any) -> Family:
    kind = model_type(model.config)
    if any(hasattr(module, STATE) for module in model.modules()):
        raise ValueError("a part of this model is patched on its own; unpatch that part first")
    return FAMILIES.get(kind, Undescribed)(model.config)


def _check(model: Any, processor: Any, family: Family, before: Options, options: Options) -> None:
    for name in ("visual_experts", "prompt_cls", "frame_positions", "expert_output", "labelled_loss"):
        if not isinstance(getattr(options, name), bool):
            raise TypeError(f"{name} must be True or False, got {getattr(options, name)!r}")
    for name in options.methods + ["labelled_loss"] * options.labelled_loss:
        if name in family.unsupported:
            raise ValueError(f"{family.name} does not support {name}: {family.unsupported[name]}")
    fixed = ["visual_experts", "expert_rank"] * before.visual_experts + [
        "prompt_cls",
        "adapter_depth",
    ] * before.prompt_cls
    for name in fixed + ["expert_output"] * before.expert_output:
        if getattr(options, name) != getattr(before, name):
            raise ValueError(f"changing {name} would drop weights that the model has; call unpatch first")
    base = model.base_model
    for tower in family.towers(base):
        if options.methods and not towers.is_tower(tower):
            raise ValueError(
                f"the tower {type(tower).__name__} is not supported; these are: {', '.join(towers.TOWERS)}"
            )
    if options.methods:
        kind = model_type(family.language_model(base).config)
        if kind not in experts.LANGUAGE_MODELS:
            raise ValueError(
                f"the language model type {kind!r} is not supported; these are: {', '.join(experts.LANGUAGE_MODELS)}"
            )
    if options.labelled_loss:
        loss.check(model)
    if (options.expert_output or options.expert_rank is not None) and not options.visual_experts:
        raise ValueError("expert_output and expert_rank need visual_experts=True")
    if processor is not None and family.inputs and not isinstance(processor, ProcessorMixin):
        raise TypeError(f"processor must be the model's AutoProcessor, got {type(processor).__name__}")


def _new_modules(base: Any, family: Family, options: Options) -> list[tuple[nn.Module, str, nn.Module]]:
    added = experts.new_experts(family.language_model(base), options) if options.visual_experts else []
    if options.prompt_cls and not hasattr(base, "prompt_adapter"):
        start = towers.initial_prefix(family.towers(base)[0])
        adapter = PromptAdapter.from_cls(start, family.prompt_width(base), options.adapter_depth)
        added.append((base, "prompt_adapter", adapter.train(base.training)))
    return added


def _added_modules(base: Any, family: Family) -> list[tuple[Any, str]]:
    names = experts.expert_names(family.options)
    added = [(layer.self_attn, name) for name in names for layer in family.language_model(base).layers]
    return added + [(base, "prompt_adapter")] * family.options.prompt_cls


@torch.no_grad()
def _is_trained(base: Any, family: Family, owner: Any, name: str) -> bool:
    """Whether the module holds anything that patching again would not bring back."""
    module = getattr(owner, name)
    if name == "prompt_adapter":
        *_, weight, bias = module.parameters()
        start = towers.initial_prefix(family.towers(base)[0]).flatten()
        return not weight.is_meta and (bool(weight.any()) or not torch.equal(bias, start.to(bias)))
    fresh = experts.new_expert(owner, name, family.options, family.language_model(base))
    if family.options.expert_rank is not None and type(module) is type(fresh):
        module, fresh = module.up, fresh.up
    pairs = zip(module.parameters(), fresh.parameters(), strict=False)
    return type(module) is not type(fresh) or any(not a.is_meta and not torch.equal(a, b) for a, b in pairs)


def _parallel_plan(model: Any, family: Family) -> dict[str, str]:
    if not family.options.visual_experts or not model._tp_plan:
        return {}
    language_model = family.language_model(model.base_model)
    path = next(name for name, module in model.named_modules() if module is language_model)
    return experts.parallel_plan(path, family.options)


def _install(model: Any, family: Family) -> Report:
    base, options = model.base_model, family.options
    report = Report(
        family.name, options, new_modules=experts.expert_names(options) + ["prompt_adapter"] * options.prompt_cls
    )
    for module in model.modules():
        restore(module)
    speed.install(model, family.speed, report)
    if options.labelled_loss:
        loss.install(model, report)
    saving.install(model)
    if not options.methods:
        return report

    if options.prompt_cls:
        (tower,) = family.towers(base)
        towers.install_prompt_token(tower)
        report.changes.append(f"prompt CLS: an adapter of depth {options.adapter_depth}")
        if towers.describe(tower).cls is None:
            report.notes.append(
                "this tower has no CLS, so the prompt is one extra token, which moves its output slightly"
            )
    if family.inputs:
        family.install_merger(base)
    if options.merge_window != (1, 1):
        base.add_module("visual_merger", family.merger)
        report.changes.append("merger: {} x {} windows before the projector".format(*options.merge_window))
        report.notes.append("pooling changes the model's answers; train with it, and use the patched processor")

    language_model = family.language_model(base)
    if language_model is not None:
        forwards.install(model, family)
    if options.visual_experts:
        experts.route_attention(language_model)
        model._tp_plan = {**(model._tp_plan or {}), **_parallel_plan(model, family)}
        report.changes.append(
            f"visual experts: {', '.join(experts.expert_names(options))} in {len(language_model.layers)} layers"
        )
    if options.frame_positions:
        positions.shift_rotary(language_model)
        report.changes.append("frame positions: one position for each view or frame")
    return report
