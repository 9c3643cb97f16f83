"""Replaces methods on single modules, never on classes, so no other model is touched.

An override is ``partial(function, module, stock, *extra)``. Being a partial, it survives deepcopy and torch.compile.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as hooks

from mmkernels.hf.core.state import pass_through

_ADDED = "_mmkernels_added"  # marks an override; true if the instance had no such attribute before


def _slot(owner: Any, name: str) -> str:
    """accelerate's device hooks take over `forward` and call `_old_forward`; overrides belong inside them."""
    return "_old_forward" if name == "forward" and "_hf_hook" in vars(owner) else name


def override(owner: Any, name: str, function: Callable[..., Any], *extra: Any) -> None:
    slot = _slot(owner, name)
    stock = getattr(owner, slot)
    replacement = partial(function, owner, stock, *extra)
    vars(replacement)[_ADDED] = slot not in vars(owner)
    vars(owner)[slot] = replacement


def override_by_keyword(
    owner: Any, name: str, function: Callable[..., Any], *extra: Any, accepts: tuple[str, ...] = ()
) -> None:
    """The function gets all arguments in one dict. The signature is kept, since generate() and Trainer read it."""
    signature = inspect.signature(_innermost(owner, name))
    parameters = list(signature.parameters.values())
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    override(owner, name, _call_by_keyword, names, function, extra)
    new = [extra_name for extra_name in accepts if extra_name not in signature.parameters]
    parameters += [inspect.Parameter(extra_name, inspect.Parameter.KEYWORD_ONLY, default=None) for extra_name in new]
    bare = [p.replace(annotation=p.empty) for p in sorted(parameters, key=lambda p: p.kind)]
    getattr(owner, _slot(owner, name)).__signature__ = inspect.Signature(bare)


@pass_through
def _call_by_keyword(
    owner: Any, stock: Any, names: tuple[str, ...], function: Any, extra: tuple[Any, ...], /, *args: Any, **kwargs: Any
) -> Any:
    if len(args) > len(names):
        raise TypeError(f"expected at most {len(names)} positional arguments, got {len(args)}")
    return function(owner, stock, *extra, {**dict(zip(names, args, strict=False)), **kwargs})


def is_override(value: Any) -> bool:
    # A wrapper made by functools.update_wrapper inherits the mark, and has `__wrapped__` too.
    return isinstance(value, partial) and _ADDED in vars(value) and "__wrapped__" not in vars(value)


def _innermost(owner: Any, name: str) -> Any:
    method = getattr(owner, _slot(owner, name))
    while is_override(method):
        method = method.args[1]
    return method


def restore(owner: Any) -> None:
    for slot in list(vars(owner)):
        while is_override(replacement := vars(owner).get(slot)):
            if vars(replacement)[_ADDED] and slot != "_old_forward":
                del vars(owner)[slot]
            else:
                vars(owner)[slot] = replacement.args[1]


def has_stock_forward(module: nn.Module) -> bool:
    """False once another library or a subclass has changed the forward, which then must not be replaced."""
    forward = _innermost(module, "forward")
    return getattr(forward, "__func__", None) is type(module).forward and forward.__module__.startswith("transformers.")


def has_foreign_hooks(module: nn.Module) -> bool:
    """Any but those by which transformers collects outputs, which change nothing."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return True
    return bool(module._forward_hooks) and any(
        getattr(hook, "__module__", "") != "transformers.utils.output_capturing"
        for hook in module._forward_hooks.values()
    )
