"""Finds the parts inside a tower or a projector by their shape, whatever their class, and also within PEFT's copies."""

import inspect
from typing import TypeVar

import torch
from torch import nn

Module = TypeVar("Module", bound=nn.Module)
CLS_NAMES = ("class_embedding", "cls_token")
_LEADING_NAMES = (*CLS_NAMES, "distillation_token", "register_tokens")


def copies(root: nn.Module, path: str) -> list[nn.Module]:
    """The module at `path`, or each copy that PEFT keeps of it. Those outlive PEFT's wrapper when it is merged."""
    found = [root]
    for name in filter(None, path.split(".")):
        found = [inner for module in found for inner in unwrapped(getattr(module, name))]
    return found


def unwrapped(module: nn.Module) -> list[nn.Module]:
    """The modules inside a wrapper of PEFT's `modules_to_save`, or else the module itself."""
    children = dict(module.named_children())
    if "modules_to_save" in children and "original_module" in children:
        return [children["original_module"], *children["modules_to_save"].children()]
    return [module]


def layer_stack(tower: nn.Module) -> str | None:
    """The path of the tower's list of layers, which is its longest list."""
    lengths = {path: len(module) for path, module in tower.named_modules() if isinstance(module, nn.ModuleList)}
    return max(lengths, key=lengths.__getitem__, default=None)


def cls_holders(tower: nn.Module) -> list[tuple[nn.Module, str]]:
    """The tower's embeddings, or PEFT's copies of them, with the name of their CLS. Empty if they have none."""
    return [
        (module, name)
        for module in list(tower.modules())[1:]
        for name, _ in module.named_parameters(recurse=False)
        if name in CLS_NAMES
    ]


def count_leading_tokens(tower: nn.Module) -> int:
    """The CLS and register tokens that come before the patches."""
    leading = [weight for name, weight in tower.named_parameters() if name.rpartition(".")[2] in _LEADING_NAMES]
    return sum(weight.shape[:-1].numel() for weight in leading)


def first_argument(module: nn.Module) -> str:
    return list(inspect.signature(type(module).forward).parameters)[1]


def takes_any_keyword(module: nn.Module) -> bool:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


class _Proxy:
    def __init__(self, module: nn.Module, replaced: dict[str, object]) -> None:
        self._module, self._replaced = module, replaced

    def __getattr__(self, name: str) -> object:
        return self._replaced[name] if name in self._replaced else getattr(self._module, name)


def view_with(module: Module, replaced: dict[str, object]) -> Module:
    """A `self` for the module's own forward, in which some attributes are others. The module is not changed."""
    if torch.compiler.is_compiling():  # torch 2.11 can't trace a shallow copy
        return _Proxy(module, replaced)  # type: ignore[return-value]
    view = object.__new__(type(module))
    vars(view).update(vars(module), **replaced)
    return view


class Owner:
    """A part's link to the model that holds it. A copy of only the part, as PEFT makes, still links to that model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __deepcopy__(self, memo: dict[int, nn.Module]) -> "Owner":
        return Owner(memo.get(id(self.model), self.model))
