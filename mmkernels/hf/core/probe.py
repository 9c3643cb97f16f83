"""Runs a module's stock forward on a stand-in, so that a replacement can be held against it at patch time.

A stand-in has the module's class and settings, but stubs for children and random parameters. So a check costs a
millisecond, and works for weights that are huge, quantised, sharded or not loaded yet. It notes every setting that the
forward reads. The replacement serves only while these, and the code itself, stay as they were.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from mmkernels.hf.core.overrides import has_stock_forward, is_library_code
from mmkernels.hf.core.private_transformers import ATTENTION_NAME, CHECKPOINTING, HUB_FUNCTIONS
from mmkernels.runtime import backends
from mmkernels.runtime.private_torch import has_hooks

Result = TypeVar("Result")
_SCALARS = (bool, int, float, str, tuple, type(None))
_MAGNITUDES = (1e-3, 1.0, 1.0, 3.0, 1e2, 1e4)  # small rows show an epsilon, and large ones a clamp
_MODULE_STATE = frozenset((*vars(nn.Module()), HUB_FUNCTIONS))


class Unrecognised(Exception):
    """The module is not what a replacement is written for. The message says why, and goes into the report."""


class Checked(NamedTuple):
    """What a check rested on."""

    methods: tuple[tuple[str, object], ...]  # of the class
    helpers: tuple[tuple[str, str, object], ...]  # functions beside the class, by Python module and name
    settings: tuple[tuple[tuple[str, ...], object], ...]  # by their path from the module


def still_holds(module: nn.Module, checked: Checked) -> bool:
    methods, helpers, settings = checked
    for name, method in methods:
        if getattr(type(module), name, None) is not method:
            return False
    for home, name, helper in helpers:
        if (present := getattr(sys.modules[home], name)) is not helper and type(present).__name__ != helper:
            return False
    for path, value in settings:
        found: object = module
        for name in path:
            found = getattr(found, name, None)
        if found is not value and found != value:
            return False
    return True


def has_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def is_dropout(module: nn.Module) -> bool:
    """Dropout, drop-path or nothing at all: a child that passes its input on unless it trains with a rate."""
    return type(module) in (nn.Identity, nn.Dropout) or (hasattr(module, "drop_prob") and has_stock_forward(module))


def is_idle(module: Any) -> bool:
    """Whether a child that was `is_dropout` at patch time does nothing in this call."""
    kind = type(module)
    if kind is nn.Dropout:
        passes = not (module.training and module.p)
    else:
        passes = kind is nn.Identity or (hasattr(module, "drop_prob") and not (module.training and module.drop_prob))
    return passes and not has_hooks(module) and "forward" not in module.__dict__


class Call(NamedTuple):
    child: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


class _Stub(nn.Module):
    def __init__(self, name: str, function: Callable[..., Any], calls: list[Call]) -> None:
        super().__init__()
        self.name, self.function, self.calls = name, function, calls

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.function(*args, **kwargs)
        self.calls.append(Call(self.name, args, kwargs, output))
        return output


class _WatchedConfig:
    def __init__(self, config: object, path: tuple[str, ...], probe: "Probe") -> None:
        self._watched = config, path, probe

    def __getattr__(self, name: str) -> object:
        config, path, probe = self._watched
        if name == ATTENTION_NAME:
            return probe.attention_name
        if not hasattr(config, name):
            probe.settings[(*path, name)] = None
        return probe.note((*path, name), getattr(config, name))


class Probe:
    """One module's stand-in. `calls` lists the calls of its children in the last run."""

    def __init__(self, module: nn.Module) -> None:
        if not has_stock_forward(module):
            raise Unrecognised("its forward is not transformers' own")
        self.kind, self.generator = type(module), torch.Generator().manual_seed(0)
        self.calls: list[Call] = []
        self.settings: dict[tuple[str, ...], object] = {}
        self.methods: dict[str, object] = {"forward": self.kind.forward}
        self.attention_name: str | None = None  # what the stand-in's config says
        self.is_watching = False
        self.stand_in = self._watched_copy(module)
        for name, child in module._modules.items():
            if child is not None:
                self.stub(name, (lambda x: x) if is_dropout(child) else self.mixer(getattr(child, "out_features", 0)))

    def _watched_copy(self, module: nn.Module) -> nn.Module:
        def read(stand_in: nn.Module, name: str) -> object:
            value = object.__getattribute__(stand_in, name)
            if not self.is_watching or name in _MODULE_STATE or name.startswith("__"):
                return value
            if inspect.ismethod(value) and value.__self__ is stand_in:
                self.methods[name] = value.__func__
                return value
            return self.note((name,), value)

        def write(stand_in: nn.Module, name: str, value: object) -> None:
            if self.is_watching:
                raise Unrecognised("its forward changes the module")
            object.__setattr__(stand_in, name, value)

        members = {"__getattribute__": read, "__setattr__": write, "__module__": self.kind.__module__}
        stand_in: nn.Module = object.__new__(type(self.kind.__name__, (self.kind,), members))
        settings = {name: value for name, value in vars(module).items() if name != "forward"}
        vars(stand_in).update(settings, **copy.deepcopy(vars(nn.Module())))
        for name, weight in module._parameters.items():
            vector = self.randn(*weight.shape) if weight is not None and weight.dim() <= 1 else None
            stand_in._parameters[name] = None if vector is None else nn.Parameter(vector)
        return stand_in

    def note(self, path: tuple[str, ...], value: object) -> object:
        if hasattr(value, "sub_configs"):
            return _WatchedConfig(value, path, self)
        if not (isinstance(value, _SCALARS) or callable(value)):
            raise Unrecognised(f"its forward depends on {'.'.join(path)}")
        # Checkpointing changes no value, so no comparison would show that a replacement leaves it out.
        self.settings[path] = False if path == (CHECKPOINTING,) else value
        return value

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def rows(self, width: int) -> Tensor:
        """[2, 6, width], with rows from tiny to huge."""
        return self.randn(2, len(_MAGNITUDES), width) * torch.tensor(_MAGNITUDES, dtype=torch.float32)[:, None]

    def mixer(self, width: int = 0) -> Callable[[Tensor], Tensor]:
        """A cheap function of its own, neither linear nor elementwise, to `width` channels or as many as it gets."""
        gain, bend, offset = self.randn(3).tolist()

        def mix(x: Tensor) -> Tensor:
            channels = torch.arange(width or x.shape[-1])
            picked = x[..., (channels + 1) % x.shape[-1]]
            return picked * torch.cos(channels * gain).to(x) + bend * torch.tanh(picked) + offset

        return mix

    def stub(self, name: str, function: Callable[..., Any]) -> None:
        self.stand_in._modules[name] = _Stub(name, function, self.calls)

    def run_stock(self, *args: Any, **kwargs: Any) -> Any:
        self.calls.clear()
        self.is_watching = True
        try:
            return self.kind.forward(self.stand_in, *args, **kwargs)
        finally:
            self.is_watching = False

    def compare(self, replacement: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Holds ``replacement(stand_in, ...)`` against the stock forward, in training and in evaluation."""
        for training in (True, False):
            self.stand_in.training = training
            expected = self.run_stock(*args, **kwargs)
            if not agree(replacement(self.stand_in, *args, **kwargs), expected):
                raise Unrecognised("it computes another formula")

    def names(self) -> set[str]:
        """The global names and attributes that the stock code mentions."""
        return {name for method in self.methods.values() for name in inspect.unwrap(method).__code__.co_names}  # type: ignore[arg-type]

    def checked(self) -> Checked:
        home = sys.modules[inspect.unwrap(self.kind.forward).__module__]
        helpers = {name: getattr(home, name, None) for name in sorted(self.names()) if "eager" not in name}
        functions = {name: helper for name, helper in helpers.items() if inspect.isfunction(helper)}
        # With the `kernels` package, some of transformers' functions are modules. Their names survive a copy.
        modules = {name: type(helper).__name__ for name, helper in helpers.items() if isinstance(helper, nn.Module)}
        if not all(map(is_library_code, (*functions.values(), *self.methods.values()))):
            raise Unrecognised("its forward calls code that is not transformers' own")
        listed = tuple((home.__name__, name, helper) for name, helper in (functions | modules).items())
        return Checked(tuple(self.methods.items()), listed, tuple(self.settings.items()))


def agree(actual: object, expected: object) -> bool:
    """The same structure, and each row of each tensor equal within fp32 rounding."""
    if isinstance(actual, tuple) and isinstance(expected, tuple):
        return len(actual) == len(expected) and all(map(agree, actual, expected))
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return actual is expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(((actual - expected).abs() <= 2e-5 * expected.abs().amax(-1, keepdim=True)).all())


@contextmanager
def probing() -> Iterator[None]:
    """On the CPU, apart from the caller's modes and random state. Any failure means that the module is unrecognised."""
    try:
        with (
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng(devices=[]),
            backends.backend("reference"),
        ):
            yield
    except Unrecognised:
        raise
    except Exception as error:
        raise Unrecognised("its forward has another form") from error
