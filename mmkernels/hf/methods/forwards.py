"""The overrides that carry a call's marks from the model's entry points down to the tower and the language model."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mmkernels.hf.core.overrides import override_by_keyword
from mmkernels.hf.core.state import Call, ModelState, current, run_in, state_of
from mmkernels.hf.core.structure import takes_any_keyword, unwrapped
from mmkernels.hf.families.base import Family, Inputs
from mmkernels.hf.methods import positions
from mmkernels.hf.methods.experts import Routing
from mmkernels.hf.methods.marks import (
    LAYOUT,
    FixedMarks,
    Given,
    Marks,
    cache_of,
    cached_length,
    mark_tokens,
    split_given,
    tokens_of,
)
from mmkernels.hf.methods.prompt_cls import ViewPrompts
from mmkernels.hf.processing.turns import Turns
from mmkernels.ops.routed.plan import route

Stock = Callable[..., Any]
# The forwards that fixed marks are for carry this keyword, unlike any that a logits processor makes meanwhile.
# Its value is None, since generate() refuses any other for a name that it does not know.
STEP = "mmkernels_step"
SOFT_TOKENS = "mmkernels_soft_tokens"  # tells generate() how many tokens PEFT puts before the prompt
_ARGUMENTS = {"visual_experts": "visual_mask", "frame_positions": "frame_ids", "prompt_cls": "prompt_mask"}


def check(base: PreTrainedModel, family: Family) -> None:
    """Raises if the model lacks a part that its family describes."""
    try:
        is_missing = family.inputs and base in (family.tower(base), family.language_model(base))
        for modality in family.inputs:
            getattr(base, f"get_{modality}_features")
    except AttributeError as error:
        raise ValueError(f"the model does not fit the description of {family.name}: {error}") from error
    if is_missing:
        raise ValueError(f"the description of {family.name} needs a tower_path or a language_model_path")


def install(model: PreTrainedModel, state: ModelState, has_methods: bool) -> None:
    """Without methods, all that is left is to keep the ranks of a distributed run in step."""
    base, family = model.base_model, state.family
    accepts = tuple(name for option, name in _ARGUMENTS.items() if option in family.options.methods)
    for language_model in unwrapped(family.language_model(base)):
        takes_any = takes_any_keyword(language_model)
        override_by_keyword(language_model, "forward", _run_language_model, state, takes_any, accepts=accepts)
    if family.inputs:
        override_by_keyword(base, "forward", _run_base, state, has_methods, accepts=accepts)
    if not has_methods:
        return
    if model is not base:
        override_by_keyword(model, "forward", _run_model, accepts=accepts)
    if hasattr(model, "generate"):
        override_by_keyword(model, "generate", _generate)
    for modality in family.inputs:
        family.kept_prefix()  # a description may work this out once, which torch.compile can't trace
        override_by_keyword(base, f"get_{modality}_features", _encode, family, modality)


def fix_marks(
    state: ModelState, base: PreTrainedModel, inputs: Inputs, given: Given, soft_tokens: int, generating: bool
) -> Call:
    """The call in which forwards that carry STEP take their marks from these inputs."""
    family, past, cached = state.family, cached_length(inputs), 0
    tokens, mask = tokens_of(inputs), inputs.get("attention_mask")
    if generating and tokens is not None and tokens.shape[1] > past:
        cached = past if mask is None or mask.shape[1] == tokens.shape[1] else 0  # generate() skips these
    marks = run_in(Call(), mark_tokens, state, base, inputs, given, cached, generating)
    to_encode = {name for name, key in family.inputs.items() if generating and inputs.get(key) is not None}
    offset = past - cached if past else soft_tokens
    return Call(fixed=FixedMarks(family, marks, offset, soft_tokens, to_encode))


def _generate(model: PreTrainedModel, stock: Stock, arguments: Inputs) -> Any:
    """Marks are fixed here, from the whole prompt: images are encoded before any forward, and what follows is text."""
    state, (given, arguments) = state_of(model), split_given(arguments)
    soft_tokens = arguments.pop(SOFT_TOKENS, 0)
    if state is None:  # another library has wrapped this override, so unpatch could not remove it
        return stock(**arguments)
    inputs = {**arguments, "input_ids": arguments["inputs"]} if arguments.get("inputs") is not None else arguments
    with torch.no_grad():
        call = fix_marks(state, model.base_model, inputs, given, soft_tokens, generating=True)
    return run_in(call, stock, **{**arguments, STEP: None})


def _run_model(model: PreTrainedModel, stock: Stock, inputs: Inputs) -> Any:
    """Only this level sees the labels."""
    state = state_of(model)
    if state is not None and state.family.options.prompt_cls and inputs.get("labels") is not None:
        return stock(**{**inputs, "prompt_labels": inputs["labels"]})
    return stock(**inputs)


def _take_marks(state: ModelState, base: PreTrainedModel, inputs: Inputs) -> tuple[Call, dict[str, Any]]:
    """The call for these inputs, and the inputs without our arguments."""
    given, stock_inputs = split_given(inputs)
    stock_inputs = {name: stock_inputs[name] for name in stock_inputs if name != STEP}
    fixed = current.call.fixed
    if STEP in inputs and fixed is not None and fixed.family is state.family:
        return Call(fixed, fixed.for_step(stock_inputs)), stock_inputs
    return Call(marks=mark_tokens(state, base, stock_inputs, given)), stock_inputs


def _run_base(base: PreTrainedModel, stock: Stock, state: ModelState, has_methods: bool, inputs: Inputs) -> Any:
    call, inputs = _take_marks(state, base, inputs) if has_methods else (Call(marks=Marks()), inputs)
    if base.training and torch.is_grad_enabled() and _has_peers() and not state.family.modalities(inputs):
        call = call._replace(marks=(call.marks or Marks())._replace(anchor=_encode_blank(base, state.family)))
    return run_in(call, stock, **inputs)


def may_have_peers() -> bool:
    """Whether this process is one of a distributed run, which may not have begun yet."""
    return _has_peers() or os.environ.get("WORLD_SIZE", "1") != "1"


def _has_peers() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def _encode_blank(base: PreTrainedModel, family: Family) -> Tensor:
    """A rank with only text encodes one blank image at zero weight, so that every rank runs the same collectives."""
    ids, marks = torch.zeros(1, 1, dtype=torch.long, device=base.device), Marks()
    if family.options.prompt_cls:
        marks = Marks(prompt_rows=ids, states=family.encode_prompts(base, Turns(ids, ids, ids)))
    blank = {name: value.to(base.device) for name, value in family.blank_image().items()}
    output = run_in(Call(marks=marks), base.get_image_features, **blank, return_dict=True)
    features = [output.pooler_output, *(output.get("deepstack_features") or ())]
    return torch.stack([part[0][:0].sum() for part in features]).sum()


def _encode(base: PreTrainedModel, stock: Stock, family: Family, modality: str, inputs: Inputs) -> Any:
    call = current.call
    marks, fixed = call.marks, call.fixed
    if fixed is not None and fixed.family is family and modality in fixed.to_encode:
        fixed.to_encode.remove(modality)
        marks = fixed.marks if marks is None else marks
    if marks is None:  # the caller's own call, or a video encoder's call of the image encoder
        return _with_layout(stock(**inputs), family, modality, inputs)

    placeholders, prompts = getattr(marks, modality), None
    if marks.states is not None and marks.prompt_rows is not None:
        rows = marks.prompt_rows.flatten()
        if placeholders is not None:
            rows = rows[(~placeholders).flatten().to(torch.uint8).argsort(stable=True)]
        prompts = ViewPrompts(base.prompt_adapter, marks.states, rows, family.layout(modality, inputs))
    output = run_in(Call(prompts=prompts), stock, **inputs)
    if placeholders is not None and modality == "image":
        _check_count(placeholders, output.pooler_output, family)
    return output if marks.repeats is None else _with_layout(output, family, modality, inputs)


def _with_layout(output: Any, family: Family, modality: str, inputs: Inputs) -> Any:
    if family.options.frame_positions and isinstance(output, Mapping) and not torch.compiler.is_compiling():
        setattr(output, LAYOUT, family.layout(modality, inputs))
    return output


def _check_count(placeholders: Tensor, features: Tensor | list[Tensor], family: Family) -> None:
    """Says more than transformers' own check of the same, and is off where that is."""
    if torch.compiler.is_compiling() or os.environ.get("TRANSFORMERS_DISABLE_TORCH_CHECK") == "1":
        return
    found, wanted = int(placeholders.sum()), sum(part.shape[:-1].numel() for part in features)
    if found != wanted:
        raise ValueError(
            f"input_ids has {found} image placeholders, but the images give {wanted} tokens at merge_window "
            f"{family.merger.window}; make the inputs with the processor that was passed to mmkernels.patch, "
            "or load it by AutoProcessor with trust_remote_code=True"
        )


def _run_language_model(
    language_model: nn.Module, stock: Stock, state: ModelState, takes_any: bool, inputs: Inputs
) -> Any:
    call, options = current.call, state.family.options
    if call.marks is None and (options.visual_experts or options.frame_positions):  # it is called on its own
        call, inputs = _take_marks(state, language_model, inputs)
    elif call.marks is None:
        inputs = split_given(inputs)[1]
    marks, routing, shift = call.marks or Marks(), None, None
    if marks.anchor is not None:
        inputs = {**inputs, "inputs_embeds": inputs["inputs_embeds"] + marks.anchor.to(inputs["inputs_embeds"])}
    if options.visual_experts and marks.visual is not None:
        routing = Routing(route(marks.visual), language_model)
        inputs = {**inputs, "routing_plan": routing.plan} if takes_any else inputs
    # Continuous batching has a cache of another kind, and takes only text.
    cache = cache_of(inputs) if options.frame_positions and hasattr(cache_of(inputs), "get_seq_length") else None
    if options.frame_positions:
        soft_tokens = 0 if call.fixed is None else call.fixed.soft_tokens
        shift = positions.position_shift(marks.repeats, inputs.get("position_ids"), cache, soft_tokens)
    output = run_in(Call(routing=routing, position_shift=shift), stock, **inputs)
    if options.frame_positions and cache is None:
        parts = output if isinstance(output, tuple) else output.to_tuple()
        cache = next((part for part in parts if hasattr(part, "get_seq_length")), None)
    if cache is not None:
        positions.remember(cache, marks.repeats)
    return output
