"""Values that an outer call hands to an inner one where transformers passes no keyword arguments on.

They last for that call in that thread. Nothing that a checkpointed layer needs when it is run again may go here.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mmkernels.runtime.private_torch import pass_through


class _Scope(threading.local):
    def __init__(self) -> None:
        self.generation: Any = None  # (family, Marks of the whole prompt, cached length), fixed by generate()
        self.marks: Any = None  # the Marks of the tokens that are being encoded
        self.in_base = False  # `marks` belongs to the language model's next call
        self.prefix_for: Any = None  # gives the tower each view's prompt token
        self.prefix: Tensor | None = None  # those tokens, while the tower runs
        self.position_shift: Any = None  # taken off the position ids at the rotary embedding
        self.anchor: Any = None  # a zero that ties idle modules to the loss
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


def current_prefix() -> Tensor | None:
    """The prompt tokens of the tower call that is running. Graph replay treats them as one of its inputs."""
    return scope.prefix


def call_with_prefix(prefix: Tensor | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call_with({"prefix": prefix}, function, *args, **kwargs)
