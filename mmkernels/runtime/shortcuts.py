"""Repeats a GPU call with next to no Python.

A launcher's launches follow from its arguments' layouts and a few settings. So a call that keeps coming is recorded
once, and written out as a function that tests for the same kind of call and launches the same kernels on new addresses:

    def shortcut(args, apply):
        a0, a1, a2, = args
        if not (a1 is None and a2 == c0 and c1(a0) and current_device() == 0 and is_deterministic() is False): return
        p0 = a0.data_ptr()
        if (p0 - 0) & 15: return
        t1 = c2(c3, c4, c5); p1 = t1.data_ptr()
        stream = current_stream(0)
        c6(c7, c8, c9, stream, c10, c11, None, None, None, p0, None, None, None, p1, ...)
        return t1

If the launcher did more than launch, take views and allocate, the shortcut calls it again instead.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmkernels.runtime import backends, direct, gpu, launches, private_torch, tuning, verify

Apply = Callable[..., Any] | None  # autograd's entry, if the call is to be differentiated
Shortcut = Callable[[Sequence[Any], Apply], Any]  # None for a call of another kind

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)
_CONSTANTS = (int, float, bool, str, bytes, list)  # the last two describe a kernel's signature to Triton's C code
_MAX_SHAPES = 256
_MAX_PER_SHAPE = 12


class Shortcuts:
    """One op's, by the shape of the first argument."""

    def __init__(self) -> None:
        self.by_shape: dict[torch.Size | None, tuple[Shortcut, ...]] = {}
        self._generation = tuning.generation
        self._is_hooked: Callable[[], bool]

    def run(self, args: Sequence[Any], apply: Apply) -> Any:
        """The outputs, or None if no shortcut fits."""
        first = args[0]
        known = self.by_shape.get(first.shape if type(first) in direct.TENSORS else None)
        if known and self._generation == tuning.generation and not private_torch.has_modes() and not self._is_hooked():
            for shortcut in known:
                if (outputs := shortcut(args, apply)) is not None:
                    return outputs
        return None

    def add(self, args: Sequence[Any], shortcut: Shortcut, generation: int) -> None:
        from mmkernels.runtime.triton_launch import is_hooked

        if generation != self._generation or len(self.by_shape) >= _MAX_SHAPES:
            self.by_shape = {}
        self._generation, self._is_hooked = generation, is_hooked
        shape = args[0].shape if isinstance(args[0], Tensor) else None
        self.by_shape[shape] = (shortcut, *self.by_shape.get(shape, ()))[:_MAX_PER_SHAPE]


def can_record(first: Tensor) -> bool:
    from mmkernels.runtime.triton_launch import is_hooked

    on_current_gpu = first.is_cuda and first.get_device() == private_torch.current_device()
    return private_torch.CAN_REPLAY and on_current_gpu and direct.is_unobserved() and not is_hooked()


class _Place(NamedTuple):
    """Where a tensor's memory comes from."""

    root: int  # an argument, an output or a temporary
    tensor: Tensor  # held, so that its id stays its own


class Recording(verify.Gate):
    """Follows one run of a launcher, and writes the shortcut."""

    records = True

    def __init__(self) -> None:
        self.generation = tuning.generation
        self._is_replayable = True
        self._roots: list[Tensor] = []
        self._places: dict[int, _Place] = {}
        self._launches: list[str] = []
        self._constants: list[Any] = []
        self._tests: list[str] = []
        self._names: list[str] = []  # of the roots that are arguments

    def run(self, launcher: Callable[..., None], args: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        for index, arg in enumerate(args):
            self._add_argument(f"a{index}", arg)
        for output in outputs:
            if id(output) not in self._places:
                self._add_root(output)
        with private_torch.dispatching_to(self):
            super().run(launcher, args, outputs)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = function(*args, **(kwargs or {}))
        if function.overloadpacket in _ALLOCATIONS and results.device == self._roots[0].device:
            self._add_root(results)
        elif function.is_view and (place := self._places.get(id(args[0]))):
            for view in [results] if isinstance(results, Tensor) else results:
                if private_torch.shares_memory(view, args[0]):
                    self._places[id(view)] = _Place(place.root, view)
                else:  # reshape and contiguous may copy
                    self.depends_on_more()
        else:
            self.depends_on_more()
        return results

    def saw(self, start: Callable[..., None], arguments: Sequence[Any]) -> None:
        self._launches.append(self._constant(start) + self._expression(tuple(arguments)))

    def depends_on_more(self) -> None:
        self._is_replayable = False

    def shortcut(
        self, name: str, args: Sequence[Any], outputs: Any, launch: Callable[[Sequence[Any]], Any]
    ) -> Shortcut:
        """`launch` is the way through the launcher."""
        inputs, index = self._roots[: len(self._names)], self._roots[0].get_device()
        tests = [*self._tests, f"{self._constant(private_torch.guard(inputs))}({', '.join(self._names)})"]
        tests += [f"current_device() == {index}", f"is_deterministic() is {private_torch.is_deterministic()}"]
        if inputs[0].dtype == torch.float32:
            tests.append(f"arithmetic(float32) == {gpu.arithmetic(torch.float32)!r}")
        lines = ["".join(f"a{i}, " for i in range(len(args))) + "= args", f"if not ({' and '.join(tests)}): return"]
        if any(tensor.requires_grad for tensor in inputs):
            lines.append("if apply is not None: return apply(*args)")
        if self._is_replayable and self._launches:
            lines += self._replay(name, outputs, index)
        else:
            lines.append(f"return {self._constant(launch)}(args)")
        return _factory(len(self._constants), tuple(lines))(*self._constants)

    def _replay(self, name: str, outputs: Any, index: int) -> list[str]:
        names, count = list(self._names), len(self._names)
        lines = [f"p{root} = {tensor}.data_ptr()" for root, tensor in enumerate(names)]
        offsets = [f"p{root} - {tensor.data_ptr() % 16}" for root, tensor in enumerate(self._roots[:count])]
        lines.append(f"if ({' | '.join(offsets)}) & 15: return")
        empty = self._constant(_filled_empty if private_torch.is_deterministic() else private_torch.empty_on_gpu)
        for root, tensor in enumerate(self._roots[count:], count):
            layout = ", ".join(map(self._constant, (tuple(tensor.shape), tensor.stride(), tensor.dtype)))
            lines.append(f"t{root} = {empty}({layout}); p{root} = t{root}.data_ptr()")
            names.append(f"t{root}")
        if isinstance(outputs, Tensor):
            result = names[self._places[id(outputs)].root]
        else:
            listed = "".join(f"{names[self._places[id(output)].root]}, " for output in outputs)
            result = f"[{listed}]" if isinstance(outputs, list) else f"({listed})"
        traced = f"if traces: record({name!r}, 'gpu')"
        return [*lines, f"stream = current_stream({index})", *self._launches, traced, f"return {result}"]

    def _add_argument(self, name: str, arg: Any) -> None:
        if isinstance(arg, Tensor):
            if place := self._places.get(id(arg)):
                self._tests.append(f"{name} is {self._names[place.root]}")
            else:
                self._add_root(arg)
                self._names.append(name)
        elif isinstance(arg, (list, tuple)) and arg and isinstance(arg[0], Tensor):
            self._tests.append(f"len({name}) == {len(arg)}")
            for index, item in enumerate(arg):
                self._add_argument(f"{name}[{index}]", item)
        elif arg is None:
            self._tests.append(f"{name} is None")
        else:
            self._tests.append(f"{name} == {self._constant(list(arg) if isinstance(arg, list) else arg)}")

    def _add_root(self, tensor: Tensor) -> None:
        self._places[id(tensor)] = _Place(len(self._roots), tensor)
        self._roots.append(tensor)

    def _expression(self, value: Any) -> str:
        kind = type(value)
        if kind in _CONSTANTS:
            return self._constant(value)
        if value is None:
            return "None"
        if kind is launches.Stream:
            return "stream"
        if kind is tuple:
            return f"({''.join([self._expression(item) + ', ' for item in value])})"
        if isinstance(value, Tensor) and (place := self._places.get(id(value))):
            offset = value.data_ptr() - self._roots[place.root].data_ptr()
            return f"p{place.root} + {self._constant(offset)}" if offset else f"p{place.root}"
        self.depends_on_more()  # such as a tensor from elsewhere
        return "None"

    def _constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"


def _filled_empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Deterministic mode fills fresh memory with NaN, which Inductor's allocation skips."""
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


@lru_cache(512)
def _factory(constants: int, lines: tuple[str, ...]) -> Callable[..., Shortcut]:
    """Sizes are among the constants, so calls that differ only in size share their code."""
    source = [f"def make({', '.join(f'c{index}' for index in range(constants))}):", "    def shortcut(args, apply):"]
    source += [*[f"        {line}" for line in lines], "    return shortcut"]
    names: dict[str, Any] = {
        "current_device": private_torch.current_device,
        "current_stream": private_torch.current_stream,
        "is_deterministic": private_torch.is_deterministic,
        "arithmetic": gpu.arithmetic,
        "float32": torch.float32,
        "traces": backends.traces,
        "record": backends.record,
    }
    exec(compile("\n".join(source), "<mmkernels shortcut>", "exec"), names)
    return names["make"]
