"""The overrides that carry a call's marks from the model's entry points down to the tower and the language model."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mmkernels.hf.core.overrides import override_by_keyword
from mmkernels.hf.core.state import call_with, scope
from mmkernels.hf.methods import positions, prompts
from mmkernels.hf.methods.marks import Marks, cache_of, cached_length, mark_tokens, tokens_of
from mmkernels.ops.routed.plan import route

STATE = "_mmkernels"  # the model's attribute that holds its Family
_GIVEN = ("visual_mask", "frame_ids", "prompt_mask")


def install(model: Any, family: Any) -> None:
    base = model.base_model
    if model is not base:
        override_by_keyword(model, "forward", _run_model, accepts=_GIVEN)
    if hasattr(model, "generate"):
        override_by_keyword(model, "generate", _generate)
    override_by_keyword(family.language_model(base), "forward", _run_language_model, family, accepts=_GIVEN)
    if family.inputs:
        override_by_keyword(base, "forward", _run_base, family, accepts=_GIVEN)
    for modality in family.inputs:
        override_by_keyword(base, f"get_{modality}_features", _encode, family, modality)


def _split_given(inputs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our arguments and the stock ones, as new dicts: torch.compile breaks its graph after an argument is mutated."""
    return {name: inputs.get(name) for name in _GIVEN}, {name: inputs[name] for name in inputs if name not in _GIVEN}


def _generate(model: Any, stock: Any, arguments: dict[str, Any]) -> Any:
    """Marks are fixed here, from the whole prompt: images are encoded before any forward, and what follows is text."""
    family, (given, arguments) = getattr(model, STATE, None), _split_given(arguments)
    inputs = {**arguments, "input_ids": arguments["inputs"]} if arguments.get("inputs") is not None else arguments
    tokens = tokens_of(inputs)
    if family is None or tokens is None:
        return stock(**arguments)
    past, mask = cached_length(inputs), inputs.get("attention_mask")
    cached = past if tokens.shape[1] > past and (mask is None or mask.shape[1] == tokens.shape[1]) else 0
    if given["prompt_mask"] is not None:
        given["prompt_mask"] = prompts.fit_mask(given["prompt_mask"], tokens, past - cached)
    with torch.no_grad():
        marks = mark_tokens(family, model.base_model, inputs, given, cached)
    values = {
        "generation": (family, marks, past - cached),
        "marks": marks,
    }
    return call_with(values, stock, **arguments)


def _run_model(model: Any, stock: Any, inputs: dict[str, Any]) -> Any:
    """Only this level sees the labels. It finds its family at each call, as other libraries may wrap it for good."""
    family, ids, labels = getattr(model, STATE, None), inputs.get("input_ids"), inputs.get("labels")
    if family is None:
        return stock(**inputs)
    if family.options.prompt_cls and ids is not None and family.modalities(inputs) and not _generating(family):
        prompt = inputs.get("prompt_mask")
        if prompt is not None and prompt.shape != ids.shape:
            prompt = prompts.fit_mask(prompt, ids, cached_length(inputs))
        real = prompts.real_tokens(ids, inputs.get("attention_mask"))
        inputs = {
            **inputs,
            "prompt_mask": prompts.without_answers(None if prompt is None else prompt != 0, labels, real),
        }
    return stock(**inputs)


def _generating(family: Any) -> bool:
    return scope.generation is not None and scope.generation[0] is family


def _marks_for(family: Any, base: Any, inputs: dict[str, Any], given: dict[str, Any]) -> Marks:
    if not _generating(family):
        if family.options.prompt_cls and base.training and given["prompt_mask"] is None and family.modalities(inputs):
            raise ValueError("the model's own forward was bypassed, so prompt_cls can't see labels; pass prompt_mask")
        return mark_tokens(family, base, inputs, given)
    (_, marks, offset), tokens = scope.generation, tokens_of(inputs)
    is_text = inputs.get("inputs_embeds") is None and not family.modalities(inputs)
    if tokens is None or is_text or (marks.visual is None and marks.repeats is None):
        return Marks(None)
    return marks.window(cached_length(inputs) - offset, *tokens.shape)


def _run_base(base: Any, stock: Any, family: Any, inputs: dict[str, Any]) -> Any:
    given, inputs = _split_given(inputs)
    marks = _marks_for(family, base, inputs, given)
    anchor = None
    if base.training and torch.is_grad_enabled() and _has_peers() and not family.modalities(inputs):
        anchor = _encode_blank(family, base)
    return call_with({"marks": marks, "anchor": anchor, "in_base": True}, stock, **inputs)


def _has_peers() -> bool:
    return (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    )


def _encode_blank(family: Any, base: Any) -> Tensor:
    """A rank with only text encodes one blank image at zero weight, so that every rank runs the same collectives."""
    ids = torch.zeros(1, 1, dtype=torch.long, device=base.device)
    marks = Marks(None)
    if family.options.prompt_cls:
        marks = Marks(None, prompt_rows=ids, states=family.encode_prompts(base, prompts.Turns(ids, ids, ids)))
    blank = {name: value.to(base.device) for name, value in family.blank_image().items()}
    output = call_with({"marks": marks}, base.get_image_features, **blank, return_dict=True)
    features = tree_leaves((output.pooler_output, output.get("deepstack_features") or []))
    return torch.stack([feature[:0].sum() for feature in features]).sum()


def _encode(base: Any, stock: Any, family: Any, modality: str, inputs: dict[str, Any]) -> Any:
    marks, prefix = scope.marks, None
    placeholders = None if marks is None else getattr(marks, modality)
    if marks is not None and marks.states is not None:
        rows = marks.prompt_rows.flatten()
        if placeholders is not None:
            rows = rows[(~placeholders).flatten().to(torch.uint8).argsort(stable=True)]
        prefix = prompts.Prefix(base.prompt_adapter, marks.states, rows, family.layout(modality, inputs))
    output = call_with({"prefix_for": prefix, "marks": None}, stock, **inputs)
    if placeholders is not None and modality == "image" and not torch.compiler.is_compiling():
        found, wanted = int(placeholders.sum()), sum(part.shape[:-1].numel() for part in output.pooler_output)
        if found != wanted:
            raise ValueError(
                f"input_ids has {found} image placeholders, but the images give {wanted} tokens at merge_window "
                f"{family.merger.window}; make the inputs with the processor that was passed to mmkernels.patch"
            )
    return output


def _run_language_model(language_model: Any, stock: Any, family: Any, inputs: dict[str, Any]) -> Any:
    given, inputs = _split_given(inputs)
    marks = scope.marks if scope.in_base else _marks_for(family, language_model, inputs, given)
    if scope.anchor is not None:
        inputs["inputs_embeds"] = inputs["inputs_embeds"] + scope.anchor.to(inputs["inputs_embeds"])
    if family.options.visual_experts and marks.visual is not None:
        inputs["routing_plan"] = route(marks.visual)
    shift = None
    if family.options.frame_positions:
        shift = positions.position_shift(marks.repeats, inputs.get("position_ids"), cache_of(inputs))
    output = call_with({"position_shift": shift, "anchor": None, "in_base": False}, stock, **inputs)
    if marks.repeats is not None:
        cache = next((part for part in _parts(output) if hasattr(part, "get_seq_length")), None)
        if cache is not None:
            positions.remember(cache, marks.repeats)
    return output


def _parts(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else output.to_tuple()
