"""Values that an outer call hands to an inner one where transformers passes no keyword arguments on.

They last for that call in that thread. Nothing that a checkpointed layer needs when it is run again may go here.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torch._dynamo.eval_frame import skip_code

Function = TypeVar("Function", bound=Callable[..., Any])


def pass_through(function: Function) -> Function:
    """For a function that only calls others. torch.compile still traces through it, but after a graph break in the
    stock model it does not start a graph here, where each different callee would count against its recompile limit."""
    skip_code(function.__code__)
    return function


class _Scope(threading.local):
    def __init__(self) -> None:
        self.generation: Any = None  # (family, Marks of the whole prompt, cached length), fixed by generate()
        self.marks: Any = None  # the Marks of the tokens that are being encoded
        self.in_base = False  # `marks` belongs to the language model's next call
        self.prefix: Any = None  # gives the tower each view's prompt token
        self.feature_layers: Any = None  # the tower's hidden states that will be read, if not all
        self.depth: int | None = None  # how many tower layers run
        self.handover: Any = None  # carries a norm's output from one tower layer to the next
        self.keys_only = False  # the tower's mask hides keys, the same for every query
        self.wants_attentions = False
        self.prefix_scores: list[Any] | None = None  # collects each tower layer's prefix attention
        self.position_shift: Any = None  # taken off the position ids at the rotary embedding
        self.anchor: Any = None  # a zero that ties idle modules to the loss
        self.hidden_states: list[Any] | None = None  # collects the language model's output
        self.grids: Any = None  # Qwen-VL's grids before merging


scope = _Scope()


@pass_through
def call_with(values: dict[str, Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    previous = {name: getattr(scope, name) for name in values}
    for name, value in values.items():
        setattr(scope, name, value)
    try:
        return function(*args, **kwargs)
    finally:
        for name, value in previous.items():
            setattr(scope, name, value)
