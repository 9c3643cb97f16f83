"""PIP-MM's prompt token: an adapter turns an image's prompt vector into the tower's CLS, or into one more token."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mmkernels.hf.core.overrides import has_instance_forward, override_by_keyword
from mmkernels.hf.core.private_accelerate import read_weight
from mmkernels.hf.core.state import ModelState, current, run_in
from mmkernels.hf.core.structure import cls_holders, copies, first_argument, layer_stack, takes_any_keyword, unwrapped
from mmkernels.hf.families.base import Family, Inputs, Layout
from mmkernels.hf.methods import cls_token, prompt_tokens
from mmkernels.hf.methods.method import Addition, Method
from mmkernels.hf.methods.prompt_tokens import PromptTokens, Slots
from mmkernels.hf.options import Options
from mmkernels.hf.report import Report
from mmkernels.nn import PromptAdapter

NAME = "prompt_adapter"  # the base model's attribute


class ViewPrompts(NamedTuple):
    """Gives the tower the prompt token of each of its views."""

    adapter: nn.Module
    states: Tensor  # [rows, width]
    rows: Tensor  # the row of `states` for each placeholder, in order
    layout: Layout

    def tokens(self, views: int) -> Tensor:
        first_tokens = self.layout.view_starts(views, self.rows.device).clamp(max=self.rows.shape[0] - 1)
        vectors = self.states[self.rows[first_tokens].to(self.states.device)]
        weight = next(self.adapter.parameters())
        return self.adapter(vectors.to(vectors.device if weight.is_meta else weight.device, weight.dtype))


class PromptCls(Method):
    option = "prompt_cls"

    def check(self, base: PreTrainedModel, family: Family, options: Options) -> None:
        tower = unwrapped(family.tower(base))[0]
        config = getattr(tower, "config", None)
        heads = getattr(config, "num_attention_heads", None) or getattr(config, "num_heads", None)
        if layer_stack(tower) is None or isinstance(heads, (list, tuple)) or hasattr(config, "depths"):
            raise ValueError(
                f"prompt_cls needs a tower that is one stack of attention layers, got {type(tower).__name__}"
            )
        for embeddings, _ in cls_holders(tower):
            if has_instance_forward(embeddings) or isinstance(getattr(embeddings, "blocks", None), nn.Module):
                raise ValueError(f"prompt_cls can't replace the CLS in the forward of {type(embeddings).__name__}")

    def new_modules(self, base: PreTrainedModel, family: Family, options: Options) -> list[Addition]:
        if hasattr(base, NAME):
            return []
        start = _initial_token(family.tower(base))
        adapter = PromptAdapter.from_cls(start, family.prompt_width(base), options.adapter_depth)
        return [Addition(base, NAME, adapter.train(base.training))]

    def install(self, model: PreTrainedModel, state: ModelState, report: Report) -> None:
        base, family = model.base_model, state.family
        projectors = [projector for path in family.inner_projector_paths(base) for projector in copies(base, path)]
        for tower in unwrapped(family.tower(base)):
            holders, looped = cls_holders(tower), None
            for embeddings, name in holders:
                cls_token.install(embeddings, name, getattr(tower, "config", None))
            if not holders:
                looped = prompt_tokens.install(tower, projectors)
            entry = _Entry(first_argument(tower), not holders, looped, takes_any_keyword(tower))
            override_by_keyword(tower, "forward", _run_tower, family, entry)
        state.packs_prompts = _has_only_attention(family.language_model(base))
        report.new_modules.append(NAME)
        report.changes.append(f"prompt CLS: an adapter of depth {family.options.adapter_depth}")
        if not holders:
            report.notes.append(
                "this tower has no CLS, so the prompt is one extra token, which moves its output slightly"
            )

    @torch.no_grad()
    def trained(self, base: PreTrainedModel, family: Family) -> set[str]:
        *_, weight, bias = base.get_submodule(NAME).parameters()
        if weight.is_meta:
            return set()
        is_new = not weight.any() and torch.equal(bias, _initial_token(family.tower(base)).flatten().to(bias))
        return set() if is_new else {NAME}

    def remove(self, model: PreTrainedModel, family: Family) -> None:
        delattr(model.base_model, NAME)


def _has_only_attention(language_model: PreTrainedModel) -> bool:
    """A convolution or a recurrent layer carries one packed text into the next."""
    kinds = set(getattr(language_model.config, "layer_types", None) or ())
    return kinds <= {"full_attention", "sliding_attention", "chunked_attention"} and not any(
        isinstance(module, nn.Conv1d) for module in language_model.modules()
    )


def _initial_token(tower: PreTrainedModel) -> Tensor:
    """The CLS; in a tower without one, the mean position embedding; without those either, a fixed vector."""
    if holders := cls_holders(tower):
        return read_weight(*holders[0])
    tables = [module for path, module in tower.named_modules() if isinstance(module, nn.Embedding) and "pos" in path]
    if tables:
        return read_weight(tables[0], "weight").mean(0)
    # Not zeros, at which a norm's gradient is huge.
    layer = tower.get_submodule(f"{layer_stack(tower)}.0")
    norm = next(module for module in layer.modules() if "Norm" in type(module).__name__ and _has_width(module, tower))
    like = read_weight(norm, "weight")
    return torch.arange(len(like), device=like.device).cos().to(like.dtype)


def _has_width(norm: nn.Module, tower: PreTrainedModel) -> bool:
    """Whether the norm has a weight for each of the tower's channels, unlike a norm of one head."""
    weight, config = getattr(norm, "weight", None), getattr(tower, "config", None)
    width = getattr(config, "embed_dim", None) or getattr(config, "hidden_size", None)
    return weight is not None and width in (None, len(weight))


class _Entry(NamedTuple):
    pixels: str  # the name of the tower's first argument
    adds_token: bool
    looped: str | None  # the attribute with the layers, if the tower's own forward loops over them
    takes_any: bool  # its forward has **kwargs


def _run_tower(tower: nn.Module, stock: Callable[..., Any], family: Family, entry: _Entry, inputs: Inputs) -> Any:
    call, pixels = current.call, inputs[entry.pixels]
    if call.prompts is None:
        raise ValueError(prompt_tokens.NEEDS_PROMPT)
    lengths = family.packed_lengths(inputs)
    prefix = call.prompts.tokens(pixels.shape[0] if lengths is None else len(lengths))
    tokens = PromptTokens(prefix, None if lengths is None else Slots.before(lengths, pixels.device))
    if entry.looped is not None:
        layers = getattr(tower, entry.looped)
        tokens = tokens._replace(first=layers[0], last=layers[-1])
        inputs = {**inputs, prompt_tokens.ARGUMENT: tokens} if entry.takes_any else inputs
        if prefix.requires_grad and not pixels.requires_grad and getattr(layers[0], "gradient_checkpointing", False):
            inputs = {**inputs, entry.pixels: pixels.detach().requires_grad_()}  # or a reentrant checkpoint is skipped
    output = run_in(call._replace(tokens=tokens), stock, **inputs)
    if entry.adds_token and getattr(output, "hidden_states", None):
        last = getattr(output, "last_hidden_state", None)
        output.hidden_states = tuple(tokens.strip_if_present(state, last) for state in output.hidden_states)
    return output
