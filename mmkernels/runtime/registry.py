"""Registers ops under ``torch.ops.mmkernels``.

An op is a ``check`` and an ``allocate``, which both take its arguments. Together they are its fake rule, and they also
run before each real kernel, so fake and real outputs cannot differ and no pointer is used unchecked. The function of
the op's name in the ``cpu`` or ``gpu`` module of its package then gets the arguments, followed by the outputs to fill.

The two run once for each signature, and plain eager calls skip the dispatcher; see `direct`.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from itertools import compress
from operator import call
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.compiler import is_compiling

from mmkernels.runtime import backends, direct, native

Cast = Callable[[torch.dtype, Sequence[Any]], Sequence[Any]]

_library = torch.library.Library("mmkernels", "DEF")
MODULES = {"cpu": "cpu", "cuda": "gpu"}  # device type -> the module that implements it
OPS: dict[str, "Op"] = {}
_MAX_PLANS = 256


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast lowers to on this tensor's device, or None if it is off."""
    device_type = tensor.device.type
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def can_autocast(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in backends.KERNEL_DTYPES


def cast_down(dtype: torch.dtype, args: Sequence[Any]) -> list[Any]:
    """The autocast rule of matrix products."""
    return [arg.to(dtype) if can_autocast(arg) else arg for arg in args]


def cast_to_widest(dtype: torch.dtype, args: Sequence[Any]) -> Sequence[Any]:
    """The autocast rule of sums."""
    return cast_down(torch.float32, args) if len({arg.dtype for arg in args if can_autocast(arg)}) > 1 else args


@cache
def _kernel(package: str, module: str, name: str) -> Callable[..., None]:
    return getattr(import_module(f"{package}.{module}"), name)


def _no_second_derivative(name: str, *_: Any) -> None:
    raise NotImplementedError(
        f"mmkernels::{name} has no derivative. For gradients of gradients, use mmkernels.backend('reference')."
    )


def reference_grads(
    function: Callable[..., Tensor], args: Sequence[Any], needed: Sequence[bool], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradients of `function`'s arguments by plain PyTorch, so that they can be differentiated again."""
    # Fresh views, or an argument that was computed from another would add its gradient to that one's.
    args = [arg.view_as(arg) if wanted else arg for arg, wanted in zip(args, needed, strict=True)]
    with backends.backend("reference"):
        found = iter(torch.autograd.grad(function(*args), list(compress(args, needed)), grad, create_graph=True))
    return tuple(next(found) if wanted else None for wanted in needed)


class _Plan(NamedTuple):
    """What the checks and the allocation gave for one signature."""

    kernel: Callable[..., None]
    allocators: list[Callable[[], Tensor]]
    tensors: list[int]  # which arguments can need a gradient
    container: type | None  # of several outputs
    on_gpu: bool


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    new = partial(like.new_empty(0).new_empty_strided, tuple(like.shape), like.stride())
    return (lambda: native.with_huge_pages(new())) if native.wants_huge_pages(like) else new


def _listed(outputs: Any) -> Sequence[Tensor]:
    return (outputs,) if isinstance(outputs, Tensor) else outputs


def _first_tensor(args: Sequence[Any]) -> Any:
    return args[0][0] if isinstance(args[0], list) else args[0]


class Op:
    """A custom op. Calling it runs the kernel where there is one, and otherwise the reference."""

    def __init__(
        self,
        package: str,
        schema: str,
        check: Callable[..., None],
        allocate: Callable[..., Any],
        reference: Callable[..., Any] | None = None,
        cast: Cast | None = None,
    ) -> None:
        self.name = schema.partition("(")[0]
        self.package, self.check, self.allocate, self.reference, self.cast = package, check, allocate, reference, cast
        self._plans: dict[Any, _Plan] = {}
        OPS[self.name] = self
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.mmkernels, self.name).default
        torch.library.register_fake(self.overload, self._outputs, lib=_library)
        for device_type, key in (("cpu", "CPU"), ("cuda", "CUDA")):
            _library.impl(self.name, partial(self.run, device_type), key)
            if cast is not None:
                _library.impl(self.name, partial(self._autocast, device_type), f"Autocast{key}")
        if reference is None:  # a backward op
            self.differentiate(partial(_no_second_derivative, self.name))

    def differentiate(self, backward: Callable[..., Any], save: Callable[..., None] | None = None) -> None:
        torch.library.register_autograd(self.overload, backward, setup_context=save, lib=_library)

        def forward(ctx: Any, *args: Any) -> Any:
            outputs = self(*args)
            if save is not None:
                save(ctx, args, outputs)
            return outputs

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._function: Any = type(f"mmkernels_{self.name}", (torch.autograd.Function,), methods)

    def __call__(self, *args: Any) -> Any:
        # Profiles list an op only if it goes through the dispatcher.
        if not is_compiling() and not profiler._is_profiler_enabled and (plan := self._direct_plan(args)):
            if torch.is_grad_enabled():
                if self.reference is None:
                    return self.overload(*args)
                for index in plan.tensors:
                    if args[index].requires_grad:
                        return self._function.apply(*args)
            return self._execute(plan, args)
        if self.reference is None or backends.use_kernels(args[0]):
            return self.overload(*args)
        if self.cast and (dtype := autocast_dtype(args[0])):
            args = tuple(self.cast(dtype, args))
        self.check(*args)
        if not is_compiling():
            backends.record(self.name, "reference")
        return self.reference(*args)

    def main_output(self, *args: Any) -> Tensor:
        """For an op whose second output serves only backward. In inference, a CPU kernel gets None for it."""
        if torch.is_grad_enabled() or is_compiling() or profiler._is_profiler_enabled:
            return self(*args)[0]
        if not (plan := self._direct_plan(args)) or plan.on_gpu:
            return self(*args)[0]
        plan.kernel(*args, output := plan.allocators[0](), None)
        if backends.traces:
            self._record(plan)
        return output

    def overwrite(self, *args: Any) -> Tensor:
        """For an elementwise op whose first argument is no longer needed: where it can, the result takes its memory."""
        can = not (torch.is_grad_enabled() or is_compiling()) and args[0].is_contiguous()
        if not (can and (plan := self._direct_plan(args))):
            return self(*args)
        with profiler.record_function(f"mmkernels::{self.name}") if profiler._is_profiler_enabled else nullcontext():
            plan.kernel(*args, args[0])
        self._record(plan)
        return args[0]

    def run(self, device_type: str, *args: Any) -> Any:
        """The implementation for one device type, as the dispatcher calls it."""
        signature = direct.signature(args)
        if plan := self._plans.get(signature):
            return self._execute(plan, args)
        outputs, first = self._outputs(*args), _first_tensor(args)
        if first.dtype == torch.float64 or not backends.has_kernels(first.device):
            raise TypeError(
                f"torch.ops.mmkernels.{self.name} has no kernel for {first.dtype} on {first.device}; "
                "the functions in mmkernels use the reference there"
            )
        if first.numel() == 0:  # whatever is not empty itself is an empty sum
            for buffer in _listed(outputs):
                buffer.zero_()
            return outputs
        plan = self._new_plan(signature, device_type, args, outputs)
        del outputs  # the plan allocates them anew
        return self._execute(plan, args)

    def _direct_plan(self, args: Sequence[Any]) -> _Plan | None:
        if backends.choice.reference or not direct.is_unobserved() or (signature := direct.signature(args)) is None:
            return None
        plan = self._plans.get(signature)
        if plan is None and backends.use_kernels(first := _first_tensor(args)) and first.numel():
            return self._new_plan(signature, first.device.type, args, self._outputs(*args))
        return plan

    def _new_plan(self, signature: Any, device_type: str, args: Sequence[Any], outputs: Any) -> _Plan:
        module = MODULES[device_type]
        plan = _Plan(
            _kernel(self.package, module, self.name),
            [_allocator(buffer) for buffer in _listed(outputs)],
            [index for index, arg in enumerate(args) if isinstance(arg, Tensor)],
            None if isinstance(outputs, Tensor) else type(outputs),
            module == "gpu",
        )
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        if signature is not None and _first_tensor(args).device.type == device_type:
            self._plans[signature] = plan
        return plan

    def _execute(self, plan: _Plan, args: Sequence[Any]) -> Any:
        outputs: Any
        if plan.container is None:
            plan.kernel(*args, outputs := plan.allocators[0]())
        else:
            plan.kernel(*args, *(outputs := plan.container(map(call, plan.allocators))))
        if backends.traces:
            self._record(plan)
        return outputs

    def _record(self, plan: _Plan) -> None:
        backends.record(self.name, "gpu" if plan.on_gpu else f"cpu/{native.instruction_set}")

    def _outputs(self, *args: Any) -> Any:
        self.check(*args)
        return self.allocate(*args)

    def _autocast(self, device_type: str, *args: Any) -> Any:
        assert self.cast is not None
        cast = self.cast(torch.get_autocast_dtype(device_type), args)
        with torch.autocast(device_type, enabled=False):
            return self.overload(*cast)
