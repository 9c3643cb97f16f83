"""The one way to change a module: replace a method on that instance, so that no other model is touched."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from mmkernels.hf.core.private_accelerate import WRAPPED_FORWARD, has_device_hook
from mmkernels.runtime.private_torch import is_compiled, pass_through

Result = TypeVar("Result")
_LIBRARIES = ("transformers.", "torch.nn.", "kernels._internals.")  # transformers decorates its layers with the last


class Override(partial):
    """``function(owner, stock, *extra, ...)``. Being a partial, it survives deepcopy, pickle and torch.compile.

    It shows the stock method's signature and annotations, since generate() and Trainer read them.
    """

    @property
    def stock(self) -> Callable[..., Any]:
        stock = self.args[1]
        if is_class_method(stock):
            owner, name = stock.args
            return getattr(type(owner), name).__get__(owner)
        return stock

    @property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self.stock)
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in vars(self).get("accepts", ())  # keyword arguments that the stock method does not name
            if name not in signature.parameters
        ]
        return signature.replace(parameters=sorted([*signature.parameters.values(), *added], key=lambda p: p.kind))

    def __getattr__(self, name: str) -> object:
        if name in ("__name__", "__qualname__", "__annotations__"):
            return getattr(self.stock, name)
        raise AttributeError(name)


@pass_through
def _call_class_method(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Looks the method up at each call, since the class may be changed later."""
    return getattr(type(owner), name)(owner, *args, **kwargs)


def is_class_method(stock: object) -> bool:
    return isinstance(stock, partial) and stock.func is _call_class_method


def _slot(owner: object, name: str) -> str:
    """accelerate's device hooks take over `forward`; overrides belong inside them."""
    return WRAPPED_FORWARD if name == "forward" and has_device_hook(owner) else name


def override(owner: object, name: str, function: Callable[..., Any], *extra: object) -> Override:
    """From now on ``owner.name(...)`` is ``function(owner, stock, *extra, ...)``, where `stock` is what it was."""
    slot = _slot(owner, name)
    stock = getattr(owner, slot)
    if slot not in vars(owner) and inspect.ismethod(stock) and stock.__self__ is owner:
        stock = partial(_call_class_method, owner, name)
    replacement = vars(owner)[slot] = Override(function, owner, stock, *extra)
    return replacement


def override_by_keyword(
    owner: object, name: str, function: Callable[..., Any], *extra: object, accepts: tuple[str, ...] = ()
) -> None:
    """As `override`, but the function gets all arguments in one dict. `accepts` adds names to the signature."""
    parameters = inspect.signature(_innermost(owner, name)).parameters.values()
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    vars(override(owner, name, _call_by_keyword, names, function, extra))["accepts"] = accepts


@pass_through
def _call_by_keyword(
    owner: object,
    stock: Callable[..., Any],
    names: tuple[str, ...],
    function: Callable[..., Result],
    extra: tuple[object, ...],
    /,
    *args: Any,
    **kwargs: Any,
) -> Result:
    if len(args) > len(names):
        raise TypeError(f"expected at most {len(names)} positional arguments, got {len(args)}")
    return function(owner, stock, *extra, {**dict(zip(names, args, strict=False)), **kwargs})


def is_override(value: object) -> bool:
    return type(value) is Override


def wiring_of(module: nn.Module, function: Callable[..., Any]) -> Any:
    """The extra argument that `function` was given, if calling the module leads straight to that override."""
    own = module.__dict__.get("forward")
    return own.args[2] if type(own) is Override and own.func is function and not is_compiled(module) else None


def is_overridden_by(module: nn.Module, function: Callable[..., Any]) -> bool:
    """Whether `function` is among the overrides of the module's forward, also inside another library's wrapper."""
    method = getattr(module, _slot(module, "forward"))
    while isinstance(method := inspect.unwrap(method), Override):
        if method.func is function:
            return True
        method = method.args[1]
    return False


def has_only_overrides(module: nn.Module) -> bool:
    """Whether calling the module leads to its class's forward through nothing but our own overrides."""
    method = module.__dict__.get("forward")
    while type(method) is Override:
        method = method.args[1]
    return (method is None or is_class_method(method)) and not is_compiled(module)


def _innermost(owner: object, name: str) -> Callable[..., Any]:
    method = getattr(owner, _slot(owner, name))
    while isinstance(method, Override):
        method = method.stock
    return method


def restore(owner: object) -> None:
    """Undo every override of this one object."""
    own = vars(owner)
    for slot in list(own):
        while isinstance(replacement := own.get(slot), Override):
            if is_class_method(replacement.args[1]) and slot != WRAPPED_FORWARD:
                del own[slot]
            else:
                own[slot] = replacement.stock


def has_instance_forward(module: nn.Module) -> bool:
    """Whether another library has given this one module a forward in place of its class's."""
    return getattr(_innermost(module, "forward"), "__func__", None) is not type(module).forward


def has_stock_forward(module: nn.Module) -> bool:
    """False once another library or a subclass has changed the forward, which then must not be replaced."""
    function = getattr(_innermost(module, "forward"), "__func__", None)
    return function is type(module).forward and is_library_code(function)


def is_library_code(function: object) -> bool:
    """Whether the function and all that it wraps were written in transformers or torch. A wrapper's `__module__` is
    copied from what it wraps, so this asks where its code lives."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    wrapped = getattr(function, "__wrapped__", None)
    return home.startswith(_LIBRARIES) and (wrapped is None or is_library_code(wrapped))
