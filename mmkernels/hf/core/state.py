"""All state: one `ModelState` for each patched model, and one `Call` for the call that a thread is running."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import Tensor

from mmkernels.hf.options import Options
from mmkernels.runtime.private_torch import pass_through

if TYPE_CHECKING:
    from mmkernels.hf.families.base import Family
    from mmkernels.hf.methods.experts import Routing
    from mmkernels.hf.methods.marks import FixedMarks, Marks
    from mmkernels.hf.methods.prompt_cls import ViewPrompts
    from mmkernels.hf.methods.prompt_tokens import PromptTokens
    from mmkernels.hf.processing.answers import Chat
    from mmkernels.hf.speed.install import Speed

Result = TypeVar("Result")
STATE = "_mmkernels"  # a patched model's attribute that holds its ModelState, and a patched processor's its Family


@dataclass
class ModelState:
    family: "Family"  # it holds the options, since a processor needs them too
    speed: "Speed"
    source: str  # the config's name or path before patching
    chat: "Chat | None" = None  # of the processor that was last passed to `patch`
    packs_prompts: bool = False  # restarting positions keep texts apart in this language model

    def current_options(self) -> Options:
        return self.family.current_options()


def state_of(model: object) -> ModelState | None:
    """None unless this very model is patched."""
    return getattr(model, STATE, None)


def family_in(model: object) -> "Family":
    if (state := state_of(model)) is None:
        raise ValueError(f"this {type(model).__name__} is not patched; call mmkernels.patch on it first")
    return state.family


def options_of(patched: object) -> Options | None:
    """The options of a model or a processor as they are now, or None if it is not patched."""
    holder = vars(patched).get(STATE)
    return None if holder is None else holder.current_options()


class Call(NamedTuple):
    """What an outer call hands to an inner one where transformers passes no keyword arguments on.

    It lasts for that call in that thread. So what a checkpointed layer needs when it is run again can't be only here.
    """

    fixed: "FixedMarks | None" = None  # from generate() or PEFT to the model's forward
    marks: "Marks | None" = None  # from the base model to its image encoder and its language model
    prompts: "ViewPrompts | None" = None  # from the image encoder to the tower
    tokens: "PromptTokens | None" = None  # from the tower to its parts
    skips_projector: bool = False  # from the image encoder to a projector that must wait for the merger
    routing: "Routing | None" = None  # from the language model to its attention
    position_shift: Tensor | None = None  # from the language model to its position embedding


class _Current(threading.local):
    def __init__(self) -> None:
        self.call = Call()


current = _Current()


@pass_through
def run_in(call: Call, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """``function(*args, **kwargs)``, with `call` as `current.call`."""
    outer, current.call = current.call, call
    try:
        return function(*args, **kwargs)
    finally:
        current.call = outer


def current_prefix() -> Tensor | None:
    """The prompt tokens of the tower call that is running. Graph replay treats them as one of its inputs."""
    tokens = current.call.tokens
    return None if tokens is None else tokens.prefix


def call_with_prefix(prefix: Tensor | None, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Runs the function with other values for the prompt tokens of the tower call that is running."""
    call = current.call
    if call.tokens is not None and prefix is not None:
        call = call._replace(tokens=call.tokens._replace(prefix=prefix))
    return run_in(call, function, *args, **kwargs)
