"""PEFT's prompt and prefix tuning put learned tokens before the input, and the model may then see only embeddings.

So the marks are made in PEFT's wrapper, which still has the ids. The learned tokens are text, and no part of a prompt.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from mmkernels.hf.core.overrides import override, override_by_keyword
from mmkernels.hf.core.state import run_in, state_of
from mmkernels.hf.families.base import Inputs
from mmkernels.hf.methods.forwards import SOFT_TOKENS, STEP, fix_marks
from mmkernels.hf.methods.marks import split_given


def follow(wrapper: nn.Module, model: PreTrainedModel) -> None:
    """Call once with each wrapper that PEFT puts directly around a patched model."""
    if any(kind.__name__ == "PeftModelForCausalLM" for kind in type(wrapper).__mro__):
        override_by_keyword(wrapper, "forward", _forward, model)
        override(wrapper, "generate", _generate, model)


def _count_soft_tokens(wrapper: Any, model: PreTrainedModel) -> int:
    """0 if there are none, or if no method needs to know."""
    state, config = state_of(model), wrapper.active_peft_config
    matters = state is not None and state.current_options().methods
    return (
        config.num_virtual_tokens if matters and config.is_prompt_learning and wrapper.has_active_enabled_adapter else 0
    )


def _forward(wrapper: nn.Module, stock: Callable[..., Any], model: PreTrainedModel, inputs: Inputs) -> Any:
    state, count = state_of(model), _count_soft_tokens(wrapper, model)
    if state is None or not count:
        return stock(**inputs)
    given, inputs = split_given(inputs)
    call = fix_marks(state, model.base_model, inputs, given, count, generating=False)
    return run_in(call, stock, **inputs, **{STEP: None})


def _generate(
    wrapper: nn.Module, stock: Callable[..., Any], model: PreTrainedModel, /, *args: Any, **kwargs: Any
) -> Any:
    count = _count_soft_tokens(wrapper, model)
    return stock(*args, **kwargs, **({SOFT_TOKENS: count} if count else {}))
